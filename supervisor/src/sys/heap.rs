//! This process's own heap.

unsafe extern "C" {
    /// It only advises the kernel about pages that hold no allocation.
    safe fn malloc_trim(pad: usize) -> i32;
}

/// Gives the kernel back the memory that has been freed.
pub fn trim() {
    malloc_trim(0);
}
