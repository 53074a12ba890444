import { setTimeout as sleep } from 'node:timers/promises';

/**
 * Gives the first truthy value of `probe`.
 * @template T
 * @param {string} what named in the error when the deadline passes
 * @param {() => T | Promise<T>} probe
 * @returns {Promise<NonNullable<T>>}
 */
export async function until(what, probe, seconds = 30) {
  const deadline = Date.now() + seconds * 1000;
  do {
    const value = await probe();
    if (value) return value;
    await sleep(50);
  } while (Date.now() < deadline);
  throw new Error(`waited ${seconds} s for ${what}`);
}
