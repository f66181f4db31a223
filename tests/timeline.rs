//! `backspin timeline`, as JSON and as a page in a real browser.

use std::fs;

use serde_json::Value;

use crate::harness::{Run, Sandbox};

const NAME: &str = "</script><b>\"&";

fn recorded(guest: &str, arguments: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.add_guest(guest, &[]);
    sandbox.record(&[], &[&[&*format!("./{guest}")], arguments].concat()).succeeds();
    sandbox
}

/// Opens the trace's page, searches it, goes to the first match, zooms in, and says what shows.
fn browse(sandbox: &Sandbox, query: &str) -> Value {
    sandbox.backspin(&["timeline", "--html", "-o", "page.html"]).run().succeeds();
    let user = format!(
        "<script>
        const get = (id) => document.getElementById(id), range = () => get('range').textContent;
        const picture = document.querySelector('canvas');
        const pixels = picture.getContext('2d').getImageData(0, 30, picture.width, picture.height - 30).data;
        const ranges = [range()];
        get('search').value = {query:?};
        get('search').dispatchEvent(new Event('input'));
        for (const button of ['next', 'zoom-in', 'whole']) {{ get(button).click(); ranges.push(range()); }}
        const seen = {{
            ranges, painted: pixels.filter((value) => value).length, bold: document.querySelectorAll('b').length,
            labels: [...get('labels').children].map((label) => label.textContent),
            matches: parseInt(get('matches').textContent), detail: get('detail').textContent,
        }};
        document.documentElement.textContent = 'SEEN' + JSON.stringify(seen).replace(/[<>&]/g, (c) => '\\\\u00' + c.charCodeAt(0).toString(16)) + 'SEEN';
        </script>"
    );
    sandbox.write("driven.html", fs::read_to_string(sandbox.path("page.html")).unwrap() + &user);
    let browser = sandbox.shell(
        "chromium --headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync \
         --disable-background-networking --disable-component-update --host-resolver-rules='MAP * ~NOTFOUND' \
         --user-data-dir=profile --dump-dom \"file://$PWD/driven.html\"",
    );
    let seen = browser
        .stdout
        .split("SEEN")
        .nth(1)
        .and_then(|seen| serde_json::from_str::<Value>(seen).ok());
    let seen = seen.unwrap_or_else(|| panic!("the page failed: {browser}"));
    let ranges = &seen["ranges"];
    assert!(ranges[1] != ranges[0] && ranges[2] != ranges[1] && ranges[3] == ranges[0], "{seen}");
    assert!(seen["painted"].as_u64() > Some(1000), "{seen}");
    seen
}

#[test]
fn json_has_a_track_for_each_thread_and_numbers_that_match_the_dump() {
    let sandbox = recorded("activities", &[]);
    sandbox.backspin(&["timeline", "-o", "timeline.json"]).run().succeeds();
    let timeline: Value =
        serde_json::from_slice(&fs::read(sandbox.path("timeline.json")).unwrap()).unwrap();
    let named = |name: &'static str| {
        timeline["traceEvents"].as_array().unwrap().iter().filter(move |it| it["name"] == name)
    };

    let threads: Vec<_> =
        named("thread_name").map(|it| (&it["args"]["name"], &it["tid"])).collect();
    let [(main_name, main), (spinner_name, spinner)] = threads[..] else { panic!("{threads:?}") };
    assert_eq!([main_name, spinner_name], ["activities", NAME]);
    assert!(named("SIGUSR1").any(|it| it["tid"] == *main));
    assert!(named("preempted").any(|it| it["tid"] == *spinner));
    let spinning = named("running").filter(|it| it["tid"] == *spinner);
    assert!(spinning.map(|it| it["dur"].as_f64().unwrap()).sum::<f64>() > 50e3);

    let sleep = named("clock_nanosleep").rfind(|it| it["dur"].as_f64() > Some(50e3)).unwrap();
    let line =
        sandbox.shell(&format!("backspin dump | grep '^ *{} \\+{main} '", sleep["args"]["event"]));
    assert!(line.stdout.contains("clock_nanosleep("), "{line}");
}

#[test]
fn the_page_zooms_searches_and_keeps_names_as_text() {
    let seen = browse(&recorded("activities", &[]), "sigusr1");
    assert!(seen["matches"] == 1 && seen["bold"] == 0, "{seen}");
    assert!(seen["labels"][1].as_str().unwrap().ends_with(NAME), "{seen}");
    assert!(seen["detail"].as_str().unwrap().contains("backspin replay -g "), "{seen}");
}

#[test]
fn the_page_copes_with_a_million_events() {
    let sandbox = recorded("handoffs", &["500000", "pipe"]);
    let info: Value = serde_json::from_str(&sandbox.shell("backspin traceinfo").stdout).unwrap();
    assert!(info["events"].as_u64() >= Some(1_000_000), "{info}");
    assert!(browse(&sandbox, "running")["matches"].as_u64() > Some(200_000));
}

#[test]
fn a_thread_that_chaos_delays_is_not_shown_running() {
    let sandbox = Sandbox::new();
    sandbox.add_guest("threads", &[]);
    let delays_of = |seed| {
        sandbox.record(&[&format!("--chaos={seed}")], &["./threads"]).succeeds();
        let timeline = sandbox.shell("backspin timeline -o slices; cat slices").stdout;
        let timeline: Value = serde_json::from_str(&timeline).unwrap();
        let slices = timeline["traceEvents"].as_array().unwrap();
        let named = |name: &'static str| slices.iter().filter(move |it| it["name"] == name);
        let number = |value: &Value| value.as_f64().unwrap();
        for delay in named("delayed by chaos") {
            let middle = number(&delay["ts"]) + number(&delay["dur"]) / 2.0;
            let covers = |it: &Value| {
                number(&it["ts"]) + 1.0 < middle
                    && middle + 1.0 < number(&it["ts"]) + number(&it["dur"])
            };
            assert!(!named("running").any(|it| it["tid"] == delay["tid"] && covers(it)), "{delay}");
        }
        named("delayed by chaos").filter(|it| number(&it["dur"]) > 100.0).count()
    };
    assert!((0..20).any(|seed| delays_of(seed) > 0));
}

#[test]
fn the_output_replaces_an_earlier_picture_but_never_a_trace() {
    let sandbox = Sandbox::new();
    sandbox.shell("backspin record -o trace true; backspin pack -o packed trace");
    let draw = |file| sandbox.backspin(&["timeline", "packed", "-o", file]).run();
    for file in ["packed", "trace/events", "trace/index"] {
        draw(file).exits_with(1).complains_of(&["is a trace", "-o"]);
    }
    for _ in 0..2 {
        draw("picture").succeeds();
    }
    sandbox.shell("backspin replay -a trace && backspin replay -a packed");
}
