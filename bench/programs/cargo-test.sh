# Builds the tests afresh and runs them, with the distribution's tokio.
cd tokio
touch src/lib.rs
cargo test --offline --lib --config 'source.crates-io.replace-with="system"' \
    --config 'source.system.directory="/usr/share/cargo/registry"' > ../run/log
cat ../run/log >&2
grep -o 'ok. 2 passed' ../run/log
