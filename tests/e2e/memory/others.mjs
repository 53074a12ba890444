// Made-up memories to hide the labelled ones among. They share the labelled ones' people, places and subjects.

const list = (/** @type {string} */ text) => text.split('|');
const PARTS = {
  who: list('Maren|Tomas|Priya|Kofi|Ines|Yusuf|Helga|Chen|Amara|Leo|The user|The chief executive|The auditor'),
  place: list('Leeds|Lisbon|Gdansk|Cork|Brazil|Japan|the basement|the warehouse|the factory|the office'),
  thing: list(
    'the quarterly report|the newsletter|the mobile app|the search index|the payments service|the Nordvik contract|' +
      'the staging cluster|the backup job|the support queue|the gift card page|the invoice template|the refund form',
  ),
  when: list('on Monday|in March|last winter|before Christmas|in September|on Friday morning|this year|in June'),
  pastime: list('chess|gardening|old films|sailing|pottery|crosswords|birdwatching|cooking'),
};
const FORMS = list(
  '{who} reviewed {thing} {when}.|{who} visited {place} {when}.|{who} asked for a summary of {thing}.|' +
    '{who} took up {pastime} {when}.|{who} thinks that {thing} needs a new owner.|' +
    'The team in {place} complained about {thing} {when}.|A meeting about {thing} was moved to {place}.|' +
    '{who} bought a book on {pastime} in {place}.|The budget for {thing} was agreed {when}.|' +
    '{who} will present {thing} to customers in {place}.',
);

/**
 * The same numbers from 0 to 1 for the same seed.
 * @param {number} seed
 */
export function randomFrom(seed) {
  return () => (seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32;
}

/**
 * Without end, and the same on every run.
 * @returns {Generator<string, never>}
 */
export function* sentences() {
  const random = randomFrom(1);
  const any = (/** @type {string[]} */ choices) => choices[Math.floor(random() * choices.length)];
  for (;;) yield any(FORMS).replace(/{(\w+)}/g, (_, /** @type {keyof typeof PARTS} */ part) => any(PARTS[part]));
}
