/**
 * The median milliseconds of each piece of work, taken by turns after a warm-up.
 * @param {number} rounds
 * @param {((round: number) => Promise<unknown>)[]} works
 */
export async function byTurns(rounds, ...works) {
  const times = works.map(() => /** @type {number[]} */ ([]));
  for (let round = 0; round < rounds + 10; round++) {
    for (const [index, work] of works.entries()) {
      const started = performance.now();
      await work(round);
      if (round >= 10) times[index].push(performance.now() - started);
    }
  }
  return times.map((all) => all.sort((a, b) => a - b)[all.length >> 1]);
}
