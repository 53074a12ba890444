// Prism takes a reference to an `$id` for a file or a URL, so its copy of a spec gets JSON pointers instead.

/** Only for resolving relative identifiers. Nothing is fetched. */
const DOCUMENT = 'https://spec.invalid/';

/**
 * Visits each object with the base URI that holds in it and its place in the document.
 * @param {any} node
 * @param {(node: any, base: string, pointer: string) => void} visit
 */
function walk(node, visit, base = DOCUMENT, pointer = '#') {
  if (node === null || typeof node !== 'object') return;
  if (typeof node.$id === 'string') base = URL.parse(node.$id, base)?.href ?? base;
  visit(node, base, pointer);
  for (const [key, child] of Object.entries(node)) {
    walk(child, visit, base, `${pointer}/${encodeURIComponent(key.replaceAll('~', '~0').replaceAll('/', '~1'))}`);
  }
}

/**
 * A copy of `spec` in which each reference to one of its own `$id`s or `$anchor`s is a pointer.
 * @param {any} spec
 */
export function withPointers(spec) {
  const copy = JSON.parse(JSON.stringify(spec));
  /** @type {Map<string | undefined, string>} */
  const pointers = new Map();
  walk(copy, (node, base, pointer) => {
    if (typeof node.$id === 'string') pointers.set(base, pointer);
    if (typeof node.$anchor === 'string') pointers.set(`${base}#${node.$anchor}`, pointer);
  });
  walk(copy, (node, base) => {
    if (typeof node.$ref === 'string') node.$ref = pointers.get(URL.parse(node.$ref, base)?.href) ?? node.$ref;
    for (const keyword of ['$id', '$anchor', '$schema', '$vocabulary']) {
      if (typeof node[keyword] === 'string') delete node[keyword];
    }
  });
  return copy;
}
