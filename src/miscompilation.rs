//! Refuses to run a build that the compiler has got wrong. docs/building.md has the fault.
//!
//! Cargo.toml turns the optimiser off, but RUSTFLAGS or a packager's profile can turn it on again.

use std::hint::black_box;

pub const REFUSAL: &str = "this capi-move was built with an optimisation that the compiler gets wrong, so it \
    could leave objects behind without noticing. Nothing was read or changed. Build it again with \
    `cargo install --locked`, with no opt-level in RUSTFLAGS, in CARGO_PROFILE_* variables or in a cargo config";

pub fn is_present() -> bool {
    let mut is_right = false;
    shift(0, 4, &mut is_right);
    !is_right
}

/// `previous` is 0, 4 and then 9. The faulty pass stops at the first two, and folds the
/// comparison that is not hidden from it to false.
#[inline(never)]
fn shift(previous: usize, current: usize, is_right: &mut bool) {
    if black_box(previous) > 4 {
        *is_right = previous > 4;
    } else {
        shift(current, black_box(9), is_right);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn this_profile_is_free_of_it() {
        assert!(!super::is_present(), "{}", super::REFUSAL);
    }
}
