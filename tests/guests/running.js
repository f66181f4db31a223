// A program to attach to. It says "ready", runs until the file `stop` exists, and checks itself.
const assert = require("assert");
const crypto = require("crypto");
const fs = require("fs");
const { setTimeout: sleep } = require("timers/promises");
const { once } = require("events");
const { Worker, isMainThread, parentPort } = require("worker_threads");

const digest = (text) => crypto.createHash("sha256").update(text).digest("hex");

async function main() {
  const worker = new Worker(__filename);
  for (let lap = 0; !fs.existsSync("stop"); lap++) {
    const text = JSON.stringify(Array.from({ length: 300 }, () => [Math.random(), crypto.randomInt(1000)]));
    await fs.promises.writeFile("text", text);
    worker.postMessage(await fs.promises.readFile("text", "utf8"));
    const [answer] = await once(worker, "message");
    assert.strictEqual(answer, digest(text));
    console.log(lap === 0 ? "ready" : `${lap} ${answer} ${performance.now()}`);
    await sleep(5);
  }
  await worker.terminate();
}

if (isMainThread) main();
else parentPort.on("message", (text) => parentPort.postMessage(digest(text)));
