// A worker counts in shared memory, in code that the JIT keeps replacing, while this thread looks.
const { Worker, isMainThread, workerData } = require('worker_threads');

if (isMainThread) {
  const shared = new Int32Array(new SharedArrayBuffer(8));
  new Worker(__filename, { workerData: shared });
  const seen = [];
  const timer = setInterval(() => {
    if (shared[0] !== 0 && seen.push(shared[0]) === 16) {
      clearInterval(timer);
      Atomics.store(shared, 1, 1);
      console.log(seen.join(' '));
    }
  }, 5);
} else {
  const table = new Map();
  while (Atomics.load(workerData, 1) === 0) {
    const lap = ++workerData[0];
    table.set(lap % 100, (table.get(lap % 37) ?? lap) % 1000 + 1);
  }
}
