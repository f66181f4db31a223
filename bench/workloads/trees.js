// @ts-check
// Computes and allocates: builds and walks many short-lived trees beside one that stays.

/** @typedef {{ value: number, children: Tree[] }} Tree */

/** @type {(depth: number, value: number) => Tree} */
const grow = (depth, value) => ({
  value,
  children: depth === 0 ? [] : [grow(depth - 1, value * 3 % 1009), grow(depth - 1, value + 1)],
});

/** @type {(tree: Tree) => number} */
const sum = (tree) => tree.children.reduce((total, child) => total + sum(child), tree.value);

const lasting = grow(18, 1);
let total = 0;
for (let lap = 0; lap < 400; lap++) {
  total += sum(grow(13, lap));
}
console.log(total, sum(lasting));
