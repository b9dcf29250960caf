//! Loads images into node containers through the Docker engine.
