//! The classic-BPF programs that Backspin installs.
#![no_std]
