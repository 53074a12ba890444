// Keeps a page's WebMCP tools in step with its site's config in toolgate.
//
// This is served without its indentation and its lines of comment, so no string may span lines, no line of code may
// start with an asterisk, and a comment costs nothing only on a line of its own.

/**
 * @typedef {object} Tool
 * @property {string} id
 * @property {string} name
 * @property {string} title
 * @property {string} description
 * @property {object} inputSchema
 * @property {object} annotations
 * @property {string[]} exposedTo
 * @property {string} executeJs
 *
 * @typedef {{name: string, description: string, selector: string, autosubmit: boolean, allowSensitive?: boolean}} FormTool
 * @typedef {{tools: Tool[], formTools: FormTool[], pollInterval: number}} Config
 * @typedef {(args: object) => Promise<unknown>} Execute
 * @typedef {(...parts: unknown[]) => void} Log
 */

/**
 * Only `registerTool` is in every build and polyfill.
 * @typedef {object} ModelContext
 * @property {(tool: object, options: object) => Promise<void> | void} registerTool
 * @property {(name: string) => void} [unregisterTool]
 * @property {() => Promise<{name: string}[]>} [getTools]
 * @property {(ready: Promise<unknown>) => void} [waitForToolsUntil]
 * @property {EventTarget['addEventListener']} [addEventListener]
 *
 * @typedef {{modelContext?: ModelContext}} ContextHolder
 * @typedef {SubmitEvent & {agentInvoked?: boolean, respondWith: (result: Promise<unknown>) => void}} AgentSubmit
 */

(() => {
  'use strict';

  const SECOND = 1000;
  const REQUEST_TIMEOUT = 20 * SECOND;
  const MAX_BACKOFF = 900 * SECOND;
  const MAX_RETRY_AFTER = 86400 * SECOND;
  const FORM_SEARCH_DELAY = 100;
  const PATH_CHECK_INTERVAL = 500;
  // Matches the type, autocomplete, name or id of a control that takes a password, a one-time code or a card.
  const SENSITIVE = /passw|one-time-code|\bcc-|(card|\bcc).?(num|no\b)|credit.?card|(\b|_|card)(cvv|cvc|csc)/i;

  /** @typedef {NonNullable<ReturnType<typeof findWebMcp>>} WebMcp */

  /** Wraps all use of the WebMCP API, which is still a draft. Returns undefined if the browser lacks the API. */
  function findWebMcp() {
    const context =
      /** @type {ContextHolder} */ (document).modelContext ?? /** @type {ContextHolder} */ (navigator).modelContext;
    if (!context?.registerTool) return;

    return {
      /**
       * @param {Tool} tool
       * @param {Execute} execute
       * @param {AbortSignal} signal
       */
      async register({ name, title, description, inputSchema, annotations, exposedTo }, execute, signal) {
        const tool = { name, title, description, inputSchema, annotations, execute };
        await context.registerTool(tool, { signal, exposedTo });
        // Earlier drafts ignore the signal.
        signal.onabort = () => context.unregisterTool?.(name);
      },

      names: async () => ((await context.getTools?.()) ?? []).map((tool) => tool.name),

      /** @param {() => void} listener */
      onChange: (listener) => context.addEventListener?.('toolchange', listener),

      /**
       * Notifies agents that more tools will be registered by the time `ready` settles.
       * @param {Promise<unknown>} ready
       */
      expect: async (ready) => context.waitForToolsUntil?.(ready),

      /** @param {Element} form */
      nameOf: (form) => form.getAttribute('toolname'),

      /**
       * Makes a form a tool until `signal` aborts.
       * @param {Element} form
       * @param {FormTool} tool
       * @param {AbortSignal} signal
       */
      label(form, tool, signal) {
        /** @type {(key: string, value: string | null) => void} */
        const set = (key, value) => (value === null ? form.removeAttribute(key) : form.setAttribute(key, value));
        const attributes = {
          tooldescription: tool.description,
          toolautosubmit: tool.autosubmit ? '' : null,
          toolname: tool.name,
        };
        for (const [key, value] of Object.entries(attributes)) {
          const original = form.getAttribute(key);
          set(key, value);
          // Restore the attribute, unless the page has changed it meanwhile.
          signal.addEventListener('abort', () => form.getAttribute(key) === value && set(key, original));
        }
        const onSubmit = (/** @type {SubmitEvent} */ submit) => {
          const event = /** @type {AgentSubmit} */ (submit);
          // If the event is cancelled already, an earlier handler may have responded, and no API reveals whether it did.
          if (event.target === form && event.agentInvoked && !event.defaultPrevented) respondTo(event);
        };
        addEventListener('submit', onSubmit, { capture: true, signal });
      },
    };

    /**
     * An AJAX form cancels its submit event, and often resets itself. The browser reports either to the agent as a
     * failure, which invites a second submission. Only this one event is patched, and the page's own response wins.
     * @param {AgentSubmit} event
     */
    function respondTo(event) {
      const { target: form, preventDefault, respondWith } = event;
      const dispatch = new AbortController();
      const { signal } = dispatch;
      setTimeout(() => dispatch.abort());

      let hasResponded = false;
      event.respondWith = (result) => {
        respondWith.call(event, result);
        hasResponded = true;
      };
      const respond = () => {
        if (hasResponded || !event.defaultPrevented || !event.eventPhase) return;
        const message = 'The page is handling the form. Check the page for the outcome before submitting again.';
        event.respondWith(Promise.resolve({ submitted: true, message }));
      };
      // Patching preventDefault catches handlers that stop propagation. The listeners catch handlers that return false.
      event.preventDefault = () => {
        preventDefault.call(event);
        respond();
      };
      for (const target of event.composedPath()) target.addEventListener('submit', respond, { signal });

      const postpone = (/** @type {Event} */ reset) => {
        if (reset.target !== form) return;
        reset.preventDefault();
        reset.stopImmediatePropagation();
        // A control named "reset" hides the form's method.
        setTimeout(() => HTMLFormElement.prototype.reset.call(form));
      };
      addEventListener('reset', postpone, { capture: true, signal });
    }
  }

  /**
   * 32-bit FNV-1a of the UTF-16 units. The gateway lets a module be cached permanently only under this version.
   * @param {string} code
   */
  function moduleVersion(code) {
    let hash = 0x811c9dc5;
    for (let at = 0; at < code.length; at++) hash = Math.imul(hash ^ code.charCodeAt(at), 0x01000193);
    return (hash >>> 0).toString(16);
  }

  /**
   * Registers a tool until `signal` aborts. Its code is imported, as evaluating text would need `unsafe-eval`.
   * @param {WebMcp} webMcp
   * @param {string} base
   * @param {Tool} tool
   * @param {AbortSignal} signal
   * @param {Log} log
   */
  async function addTool(webMcp, base, tool, signal, log) {
    const url = `${base}tools/${tool.id}.js?v=${moduleVersion(tool.executeJs)}`;
    /** @type {Promise<{default: Execute}> | undefined} */
    let module;
    // A page remembers a failed import by its URL, so each further attempt has a fragment of its own.
    let fragment = '';
    const load = () =>
      (module ??= import(url + fragment).catch((error) => {
        module = undefined;
        fragment = `#${Math.random()}`;
        throw error;
      }));

    /** @type {Execute} */
    const execute = async (args) => {
      try {
        const { default: run } = await load();
        // Polyfills refuse a result that is not JSON.
        return (await run(args ?? {})) ?? null;
      } catch (error) {
        log(`${tool.name} failed:`, error);
        return { error: String(/** @type {Error | undefined} */ (error)?.message ?? error) };
      }
    };

    try {
      await webMcp.register(tool, execute, signal);
      log(`${tool.name} is registered`);
      // Loading ahead of the first call keeps the tool working while the gateway is down.
      load().catch((error) => log(`${tool.name} cannot load its code; does script-src allow ${base}?`, error));
    } catch (error) {
      log(`${tool.name} is not registered:`, error);
    }
  }

  const WITHHELD = 'is not registered: its form has password or card inputs; see allow_sensitive';
  // Remembered, so that a password field stays sensitive while the page shows it as text.
  const sensitiveControls = new WeakSet();

  /** @param {Element} form */
  function isSensitive(form) {
    // A control named "elements" hides the form's own list.
    const controls = /** @type {HTMLInputElement[]} */ ([...Reflect.get(HTMLFormElement.prototype, 'elements', form)]);
    for (const control of controls) {
      const { type, autocomplete, name, id } = control;
      const takesText = !/hidden|submit|button|checkbox|radio|fieldset/.test(type);
      if (takesText && SENSITIVE.test([type, autocomplete, name, id].join())) sensitiveControls.add(control);
    }
    return controls.some((control) => sensitiveControls.has(control));
  }

  /**
   * Keeps a form tool on the first free form that its selector matches, until `signal` aborts.
   * @param {WebMcp} webMcp
   * @param {FormTool} tool
   * @param {AbortSignal} signal
   * @param {Log} log
   * @returns {() => Promise<void>} searches the page again
   */
  function addFormTool(webMcp, tool, signal, log) {
    /** @type {{form: Element, label: AbortController} | undefined} */
    let current;
    let lastState = '';
    const release = () => {
      current?.label.abort();
      current = undefined;
    };
    signal.onabort = release;

    const matching = () => [...document.querySelectorAll(tool.selector)].filter((node) => node.localName === 'form');
    const isFree = (/** @type {Element} */ form) => webMcp.nameOf(form) === null;
    const isAllowed = (/** @type {Element} */ form) => tool.allowSensitive || !isSensitive(form);

    const search = async () => {
      const forms = matching().filter(isAllowed);
      if (current && forms.includes(current.form) && webMcp.nameOf(current.form) === tool.name) return;
      release();
      if (!forms.length) return matching().length ? WITHHELD : `is not registered: no form matches ${tool.selector}`;
      if (!forms.some(isFree)) return 'is not registered: its form has a toolname already';
      // Taking the name off the form later would unregister the page's tool.
      if ((await webMcp.names()).includes(tool.name)) return 'is not registered: the page has a tool of that name';
      const form = matching().filter(isAllowed).find(isFree);
      if (!form || current || signal.aborted) return;
      current = { form, label: new AbortController() };
      webMcp.label(form, tool, current.label.signal);
      return `is registered on ${tool.selector}`;
    };

    return async () => {
      const state = await search().catch((error) => `is not registered: ${error}`);
      if (!state || state === lastState) return;
      lastState = state;
      // The site's owner has asked for this tool, and must find out why it is missing without data-debug.
      if (state === WITHHELD) console.warn('[toolgate]', `${tool.name} ${state}`);
      else log(`${tool.name} ${state}`);
    };
  }

  /**
   * @param {WebMcp} webMcp
   * @param {string} base
   * @param {Log} log
   * @returns {(config: Pick<Config, 'tools' | 'formTools'>) => Promise<unknown>} makes the page's tools match a config
   */
  function createRegistry(webMcp, base, log) {
    /**
     * Keyed by the whole definition, so a changed tool is removed and added again.
     * @type {Map<string, {name: string, controller: AbortController, search?: () => Promise<void>}>}
     */
    const entries = new Map();

    // However busy the page is, it pays for one callback and one search per delay, and for none without form tools.
    let timer = 0;
    const observer = new MutationObserver(searchSoon);
    function searchSoon() {
      observer.disconnect();
      timer ||= setTimeout(searchForms, FORM_SEARCH_DELAY);
    }
    function searchForms() {
      clearTimeout(timer);
      timer = 0;
      const searches = [...entries.values()].flatMap((entry) => entry.search?.() ?? []);
      if (searches.length) observer.observe(document, { subtree: true, childList: true, attributes: true });
      return Promise.all(searches);
    }
    webMcp.onChange(searchSoon);

    return ({ tools, formTools }) => {
      const wanted = new Map([...tools, ...formTools].map((tool) => [JSON.stringify(tool), tool]));
      for (const [key, { name, controller }] of entries) {
        if (wanted.delete(key)) continue;
        entries.delete(key);
        controller.abort();
        log(`${name} is removed`);
      }
      const registrations = [];
      for (const [key, tool] of wanted) {
        const controller = new AbortController();
        let search;
        if ('selector' in tool) search = addFormTool(webMcp, tool, controller.signal, log);
        else registrations.push(addTool(webMcp, base, tool, controller.signal, log));
        entries.set(key, { name: tool.name, controller, search });
      }
      return Promise.all([...registrations, searchForms()]);
    };
  }

  /**
   * In milliseconds. A proxy in front of the gateway may send a date.
   * @param {Response} response
   */
  function retryAfter(response) {
    const value = response.headers.get('Retry-After') ?? '';
    const wait = /^\d+$/.test(value) ? Number(value) * SECOND : Date.parse(value) - Date.now();
    return wait > 0 ? Math.min(wait, MAX_RETRY_AFTER) : 0;
  }

  /**
   * Fetches the config for the current path: now, after each navigation, and at its interval.
   * @param {WebMcp} webMcp
   * @param {string} base
   * @param {Log} log
   */
  function pollConfig(webMcp, base, log) {
    const apply = createRegistry(webMcp, base, log);
    let path = '';
    let interval = 300 * SECOND;
    let failures = 0;
    let dueAt = 0;
    let quietUntil = 0;
    let timer = 0;
    // Whether the config for the current `path` has been requested, and whether it has been received.
    let hasRequested = false;
    let hasConfig = false;
    /** @type {AbortController | undefined} */
    let request;

    function schedule() {
      clearTimeout(timer);
      // An agent may work in a background tab, so even there each path's config is requested once.
      if (request || (document.hidden && hasRequested)) return;
      const wait = Math.max(dueAt, quietUntil) - Date.now();
      if (wait > 0) {
        timer = setTimeout(schedule, wait);
      } else {
        const done = poll();
        if (!hasConfig) webMcp.expect(done).catch(log);
      }
    }

    async function poll() {
      const current = (request = new AbortController());
      const deadline = setTimeout(() => current.abort(), REQUEST_TIMEOUT);
      const isStale = () => {
        checkPath();
        return request !== current;
      };
      let wait, applied;
      hasRequested = true;
      try {
        // With `no-cache` the browser itself adds If-None-Match, whatever max-age says.
        // Setting that header here would cost a preflight request.
        const response = await fetch(`${base}config?path=${encodeURIComponent(path)}`, {
          cache: 'no-cache',
          credentials: 'omit',
          referrerPolicy: 'no-referrer',
          priority: 'low',
          signal: current.signal,
        });
        const isGone = response.status === 404;
        if (!response.ok && !isGone) {
          quietUntil = Date.now() + retryAfter(response) * (1 + Math.random() / 5);
          throw new Error(`HTTP ${response.status}`);
        }
        /** @type {Config} */
        const config = isGone ? { tools: [], formTools: [] } : await response.json();
        if (isStale()) return;
        if (isGone) log('the gateway has no such site; check data-site');
        else if (!hasConfig) log(`${path} has ${config.tools.length + config.formTools.length} tools`);
        applied = apply(config);
        if (config.pollInterval >= 1) interval = config.pollInterval * SECOND;
        wait = interval;
        failures = 0;
        hasConfig = true;
      } catch (error) {
        if (isStale()) return;
        log('cannot get the config, so the tools stay as they are:', error);
        // A page that still lacks its tools should not wait a whole interval for them.
        wait = Math.min((hasConfig ? interval : SECOND) * 2 ** ++failures, Math.max(interval, MAX_BACKOFF));
      } finally {
        clearTimeout(deadline);
      }
      // The jitter spreads out tabs that loaded, or lost the gateway, together.
      dueAt = Date.now() + wait * (0.9 + Math.random() / 5);
      request = undefined;
      schedule();
      await applied;
    }

    function restart() {
      request?.abort();
      request = undefined;
      path = location.pathname;
      hasRequested = hasConfig = false;
      dueAt = 0;
      schedule();
    }

    function checkPath() {
      if (path !== location.pathname) restart();
    }

    // Browsers with a polyfill may lack the Navigation API, and a page's own `var navigation` replaces it.
    if (window.Navigation && window.navigation instanceof Navigation) {
      navigation.addEventListener('currententrychange', checkPath);
    } else {
      setInterval(checkPath, PATH_CHECK_INTERVAL);
    }
    addEventListener('pageshow', (event) => event.persisted && restart());
    addEventListener('online', () => failures && restart());
    document.addEventListener('visibilitychange', schedule);
    restart();
  }

  /**
   * @param {HTMLScriptElement} tag
   * @param {Log} log
   */
  async function start(tag, log) {
    const { site } = tag.dataset;
    if (!site) return log('the script tag has no data-site');
    // Relative to the snippet, so that a proxy or CDN can serve both under any prefix.
    const base = new URL(`api/sites/${encodeURIComponent(site)}/`, tag.src).href;

    const running = Symbol.for(`toolgate:${site}`);
    if (running in window) return log('the snippet is on this page already');
    Object.defineProperty(window, running, { value: true });

    // An async script can run before a deferred polyfill that precedes it in the page.
    if (!findWebMcp() && document.readyState !== 'complete') {
      await new Promise((resolve) => addEventListener('load', resolve, { once: true }));
    }
    const webMcp = findWebMcp();
    if (webMcp) pollConfig(webMcp, base, log);
    else log('this browser has no WebMCP, or the page is not a secure context');
  }

  const tag = document.currentScript;
  if (tag instanceof HTMLScriptElement) {
    /** @type {Log} */
    const log = 'debug' in tag.dataset ? (...parts) => console.info('[toolgate]', ...parts) : () => {};
    start(tag, log).catch(log);
  }
})();
