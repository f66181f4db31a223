//! Builds the `rrpage` image, and makes the binary static and small however it is installed.

mod image;
mod lean_zstd;
mod static_link;

use std::env;
use std::error::Error;
use std::path::PathBuf;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    static_link::configure(&out)?;
    lean_zstd::configure();
    image::build(&out)
}
