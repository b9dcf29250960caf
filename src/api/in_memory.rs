//! Lets a test put a server of its own under every client that its thread makes.

use std::cell::RefCell;

use crate::kubeconfig::Endpoint;

type Connect = Box<dyn Fn(&Endpoint) -> kube::Client>;

thread_local! {
    static CONNECT: RefCell<Option<Connect>> = RefCell::default();
}

pub fn serve(connect: impl Fn(&Endpoint) -> kube::Client + 'static) {
    CONNECT.set(Some(Box::new(connect)));
}

pub(super) fn client(endpoint: &Endpoint) -> Option<kube::Client> {
    CONNECT.with_borrow(|connect| Some(connect.as_ref()?(endpoint)))
}
