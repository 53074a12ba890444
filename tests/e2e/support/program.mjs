import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';

/** @param {string} path relative to tests/e2e */
export const local = (path) => fileURLToPath(new URL(`../${path}`, import.meta.url));

/**
 * Runs a program to its end. A non-zero exit code is a result, and anything else that stops it is an error.
 * @param {string} program
 * @param {string[]} args
 * @param {{input?: string, cwd?: string, env?: Record<string, string>}} [options]
 * @returns {Promise<{code: number, stdout: string, stderr: string}>}
 */
export function run(program, args, { input, cwd, env } = {}) {
  return new Promise((resolve, reject) => {
    const options = { cwd, env: { ...process.env, ...env }, maxBuffer: 1 << 28, timeout: 300_000 };
    const child = execFile(program, args, options, (error, stdout, stderr) => {
      const code = error ? error.code : 0;
      if (typeof code === 'number') resolve({ code, stdout, stderr });
      else reject(error);
    });
    child.stdin?.end(input);
  });
}
