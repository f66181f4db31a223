# Takes a screenshot of a page that a script draws.
mkdir run/profile
echo 'user_pref("browser.dom.window.dump.enabled", true);' > run/profile/user.js
firefox-esr --headless --no-remote --profile run/profile --window-size 300,300 \
    --screenshot "$PWD/run/page.png" "file://$PWD/page.html" > run/log
grep 'the script found' run/log
sha256sum run/page.png
