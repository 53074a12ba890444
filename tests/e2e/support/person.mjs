// A person who opens a connect link, at oidc-provider's development pages.

const MAX_PAGES = 12;

/**
 * Signs in and consents, or else cancels.
 * @param {string} link
 * @param {{login: string} | 'cancel'} choice
 * @returns {Promise<string>} the callback URL that the authorization server sends the browser to
 */
export async function authorize(link, choice) {
  const cookies = new Map();
  let url = new URL(link);
  /** @type {URLSearchParams | undefined} */
  let form;
  for (let page = 0; page < MAX_PAGES; page++) {
    if (url.origin !== new URL(link).origin) return url.href;
    const headers = { cookie: [...cookies.values()].join('; ') };
    const response = await fetch(url, { method: form ? 'POST' : 'GET', headers, body: form, redirect: 'manual' });
    for (const cookie of response.headers.getSetCookie()) cookies.set(cookie.split('=')[0], cookie.split(';')[0]);
    const html = await response.text();
    const location = response.headers.get('location');
    const prompt = /name="prompt" value="(\w+)"/.exec(html)?.[1];
    form = undefined;
    if (location) url = new URL(location, url);
    else if (!prompt) throw new Error(`${url.pathname}: ${response.status} ${html}`);
    else if (choice === 'cancel') url = new URL(`${url}/abort`);
    else form = new URLSearchParams({ prompt, login: choice.login, password: 'any' });
  }
  throw new Error('the authorization server never sent the browser back');
}
