//! Tells the supervisor's build script where this crate's source is, so that it can build the image.

fn main() {
    // Asked when this runs, since a target folder may have been copied from another checkout.
    let source = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::metadata=source={source}");
    println!("cargo::rerun-if-changed=build.rs");
}
