// Order, under Node: a read is taken to come after a write that was never awaited.
const { rm, readFile, writeFile } = require("node:fs/promises");
const { setTimeout: sleep } = require("node:timers/promises");

/** @returns {Promise<void>} */
async function main() {
  const name = `state-${process.pid}`;
  await writeFile(name, "old");
  const saved = writeFile(name, "new");
  await (process.env.FIXED ? saved : sleep(40));
  const text = await readFile(name, "utf8");
  await saved;
  await rm(name);
  process.exitCode = text === "new" ? 0 : 1;
}

main();
