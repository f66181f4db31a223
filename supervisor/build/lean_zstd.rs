//! Leaves out of the binary the zstd compressors that Backspin never selects: those for dictionaries,
//! and those of levels above 8. That makes room to build the rest for speed.

const STRATEGIES: [&str; 5] = ["fast", "doubleFast", "greedy", "lazy", "lazy2"];
const WITH_DICTIONARY: [&str; 4] =
    ["dictMatchState", "dictMatchState_row", "dedicatedDictSearch", "dedicatedDictSearch_row"];
const TREE_STRATEGIES: [&str; 4] = ["btlazy2", "btopt", "btultra", "btultra2"];

pub fn configure() {
    let with_dictionary = STRATEGIES
        .iter()
        .flat_map(|strategy| WITH_DICTIONARY.map(|mode| format!("{strategy}_{mode}")));
    let with_trees = TREE_STRATEGIES.iter().flat_map(|strategy| {
        ["", "_extDict", "_dictMatchState"].map(|mode| format!("{strategy}{mode}"))
    });
    // Only a table refers to them, so the linker drops whichever no longer has its name.
    for name in with_dictionary.chain(with_trees) {
        println!("cargo::rustc-link-arg-bins=-Wl,--defsym=ZSTD_compressBlock_{name}=abort");
    }
}
