// @ts-check
"use strict";

/** @typedef {{activities: [string, string][], tracks: {label: string, slices: number[]}[]}} Data */
/**
 * Slices as columns, in order of their starts, in nanoseconds.
 * @typedef {{row: number, label: string, activity: number[], start: number[], end: number[], event: number[]}} Lane
 */
/** @typedef {{lane: Lane, index: number}} Place */

const ROW = 28, AXIS = 24, NARROWEST_VIEW = 1000;
/** @type {Record<string, string>} */
const COLOURS = { running: "#3f9d63", blocked: "#c3cad6", signal: "#d22b3f", preemption: "#ee9216" };

/** @param {string} id */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const canvas = /** @type {HTMLCanvasElement} */ (document.querySelector("canvas"));
const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
const search = /** @type {HTMLInputElement} */ (element("search"));
/** @type {Data} */
const data = JSON.parse(element("data").textContent ?? "");

/** Each track gives two lanes, drawn one over the other: stretches of time, then instants. */
const lanes = data.tracks.flatMap(({ label, slices }, row) => {
  /** @returns {Lane} */
  const empty = () => ({ row, label, activity: [], start: [], end: [], event: [] });
  const [stretches, instants] = [empty(), empty()];
  for (let at = 0, start = 0, event = 0; at < slices.length; at += 4) {
    const lane = ["running", "blocked"].includes(data.activities[slices[at]][1]) ? stretches : instants;
    lane.activity.push(slices[at]);
    lane.start.push((start += slices[at + 2]));
    lane.end.push(start + slices[at + 1]);
    lane.event.push((event += slices[at + 3]));
  }
  element("labels").append(Object.assign(document.createElement("div"), { textContent: label, title: label }));
  return [stretches, instants];
});
const duration = lanes.reduce((longest, lane) => Math.max(longest, lane.end.at(-1) ?? 0), NARROWEST_VIEW);

let view = { start: 0, length: duration };
/** @type {Place | undefined} */
let selected;
/** @type {Place[]} */
let matches = [];
let nextMatch = 0;

/** @param {number} nanoseconds */
const timeText = (nanoseconds) => `${(nanoseconds / 1e6).toFixed(view.length < 1e5 ? 5 : 3)} ms`;
/** @param {number} time */
const xOf = (time) => ((time - view.start) / view.length) * canvas.clientWidth;
/** @param {number} x */
const timeAt = (x) => view.start + (x / canvas.clientWidth) * view.length;
/** The canvas covers only the window, and stays put while the labels scroll. @param {number} row */
const yOf = (row) => AXIS + row * ROW - scrollY;

/** The first slice that ends at or after a time. @param {Lane} lane @param {number} time */
function firstFrom(lane, time) {
  let [low, high] = [0, lane.end.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (lane.end[middle] < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Draws at most about one slice a pixel, however many there are. @param {Lane} lane */
function drawLane(lane) {
  const y = yOf(lane.row);
  let index = firstFrom(lane, view.start);
  while (index < lane.start.length && lane.start[index] <= view.start + view.length) {
    const [name, category] = data.activities[lane.activity[index]];
    const left = Math.max(xOf(lane.start[index]), 0);
    const width = Math.max(Math.min(xOf(lane.end[index]), canvas.clientWidth) - left, 1);
    pen.fillStyle = COLOURS[category];
    if (category === "running" || category === "blocked") pen.fillRect(left, y + 6, width, ROW - 10);
    else pen.fillRect(left - 1, y + 1, 2, ROW - 2);
    if (category === "blocked" && width > pen.measureText(name).width + 8) {
      pen.fillStyle = "#1c2330";
      pen.fillText(name, left + 4, y + 19);
    }
    index = Math.max(index + 1, firstFrom(lane, timeAt(left + width)));
  }
}

function draw() {
  const top = document.querySelector("header")?.offsetHeight ?? 0;
  const height = Math.min(AXIS + data.tracks.length * ROW, innerHeight - top);
  Object.assign(canvas.style, { top: `${top}px`, height: `${height}px` });
  [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, height * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  lanes.filter((lane) => yOf(lane.row) > -ROW && yOf(lane.row) < height).forEach(drawLane);
  if (selected) {
    const { lane, index } = selected;
    const left = Math.max(xOf(lane.start[index]), -9);
    const right = Math.min(xOf(lane.end[index]), canvas.clientWidth + 9);
    pen.strokeRect(left - 2, yOf(lane.row) + 1, right - left + 4, ROW - 2);
  }
  pen.clearRect(0, 0, canvas.clientWidth, AXIS);
  pen.fillStyle = "#5a6578";
  for (let x = 0; x < canvas.clientWidth; x += 150) {
    pen.fillRect(x, 4, 1, AXIS - 6);
    pen.fillText(timeText(timeAt(x)), x + 4, 15);
  }
  element("range").textContent = `${timeText(view.start)} to ${timeText(view.start + view.length)}`;
}

/** @param {number} start @param {number} length */
function show(start, length) {
  view = { start: Math.max(Math.min(start, duration - length), 0), length };
  draw();
}

/** @param {number} length */
const allowed = (length) => Math.min(Math.max(length, NARROWEST_VIEW), duration);

/** @param {number} factor @param {number} x The point that stays where it is. */
function zoom(factor, x = canvas.clientWidth / 2) {
  const length = allowed(view.length * factor);
  show(timeAt(x) - (x / canvas.clientWidth) * length, length);
}

/** @param {Place} place */
function select(place) {
  const { lane, index } = (selected = place);
  const [name] = data.activities[lane.activity[index]];
  const length = lane.end[index] - lane.start[index];
  element("detail").textContent =
    `${lane.label}: ${name} at ${timeText(lane.start[index])}${length ? ` for ${timeText(length)}` : ""}` +
    ` · backspin replay -g ${lane.event[index]}`;
  draw();
}

/** The slice that an event falls in. @param {number} event @returns {Place[]} */
function placeOfEvent(event) {
  /** @type {Place[]} */
  let best = [];
  for (const lane of lanes) {
    lane.event.forEach((number, index) => {
      const closest = best.length ? best[0].lane.event[best[0].index] : 0;
      if (number <= event && number > closest) best = [{ lane, index }];
    });
  }
  return best;
}

/** @param {string} text @returns {Place[]} */
function placesNamed(text) {
  const named = data.activities.map(([name]) => name.toLowerCase().includes(text));
  /** @type {Place[]} */
  const places = [];
  for (const lane of lanes) {
    const whole = lane.label.toLowerCase().includes(text);
    lane.activity.forEach((activity, index) => (whole || named[activity]) && places.push({ lane, index }));
  }
  return places.sort((a, b) => a.lane.start[a.index] - b.lane.start[b.index]);
}

function goToNextMatch() {
  if (!matches.length) return;
  const { lane, index } = matches[nextMatch++ % matches.length];
  const length = allowed(Math.max((lane.end[index] - lane.start[index]) * 8, 2e5));
  scrollTo(0, lane.row * ROW - innerHeight / 2);
  show((lane.start[index] + lane.end[index] - length) / 2, length);
  select({ lane, index });
}

search.oninput = () => {
  const text = search.value.trim().toLowerCase();
  matches = !text ? [] : /^\d+$/.test(text) ? placeOfEvent(Number(text)) : placesNamed(text);
  nextMatch = 0;
  element("matches").textContent = text && `${matches.length} found`;
};
search.onkeydown = (key) => void (key.key === "Enter" && goToNextMatch());
element("next").onclick = goToNextMatch;
element("zoom-in").onclick = () => zoom(0.5);
element("zoom-out").onclick = () => zoom(2);
element("whole").onclick = () => show(0, duration);
canvas.onwheel = (wheel) => {
  wheel.preventDefault();
  zoom(Math.exp(wheel.deltaY / 300), wheel.offsetX);
};
canvas.onpointermove = (pointer) => {
  if (pointer.buttons) show(timeAt(-pointer.movementX), view.length);
};
canvas.onclick = (click) => {
  const row = Math.floor((click.offsetY - yOf(0)) / ROW);
  for (const lane of lanes.filter((lane) => lane.row === row).reverse()) {
    const index = firstFrom(lane, timeAt(click.offsetX - 2));
    if (lane.start[index] <= timeAt(click.offsetX + 2)) return select({ lane, index });
  }
};
onresize = onscroll = draw;
draw();
