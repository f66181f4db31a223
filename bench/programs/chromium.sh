# Prints the page that a script builds. Chromium's own sandbox is on.
chromium --headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update \
    --host-resolver-rules='MAP * ~NOTFOUND' --user-data-dir=run/profile \
    --dump-dom "file://$PWD/page.html" > run/page
grep -o 'the script found [0-9]* primes' run/page
