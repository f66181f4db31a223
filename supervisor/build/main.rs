//! Builds the `rrpage` image, and makes the binary static however it is installed.

mod image;
mod static_link;

use std::env;
use std::error::Error;
use std::path::PathBuf;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    static_link::configure(&out)?;
    image::build(&out)
}
