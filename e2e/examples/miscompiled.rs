//! A correct program that Rust 1.95 gets wrong when it optimises. scripts/check-ir.sh must fail on it.

use std::hint::black_box;

fn main() {
    let mut is_right = false;
    shift(0, 4, &mut is_right);
    println!("{}", if is_right { "right" } else { "wrong" });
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
