// @ts-check
// Workers that race on a SharedArrayBuffer, in code that is hot enough to be compiled.
const { Worker, isMainThread, workerData } = require("node:worker_threads");

const [EXACT, RACY, FINISHED] = [0, 1, 2];
const WORKERS = 2;

/** @param {Int32Array} shared @returns {void} */
function work(shared) {
  /** @type {{ lap: number }[]} */
  const garbage = [];
  for (let lap = 0; lap < 2e6; lap++) {
    garbage[lap % 1000] = { lap };
    Atomics.add(shared, EXACT, 1);
    shared[RACY] = (shared[RACY] * 31 + lap) | 0;
  }
  Atomics.add(shared, FINISHED, 1);
  Atomics.notify(shared, FINISHED);
}

if (isMainThread) {
  const shared = new Int32Array(new SharedArrayBuffer(12));
  for (let i = 0; i < WORKERS; i++) new Worker(__filename, { workerData: shared });
  for (let seen; (seen = Atomics.load(shared, FINISHED)) < WORKERS; ) {
    Atomics.wait(shared, FINISHED, seen);
  }
  console.log("exact:", shared[EXACT]);
  console.error("racy:", shared[RACY], Math.random());
} else {
  work(workerData);
}
