// Keeps a page's WebMCP tools in step with its site's config in toolgate.

/**
 * @typedef {object} Tool
 * @property {string} id
 * @property {string} name
 * @property {string} title
 * @property {string} description
 * @property {object} inputSchema
 * @property {object} annotations
 * @property {string[]} exposedTo
 * @property {string} [executeJs] without it, the tool is a call of the gateway
 *
 * @typedef {{name: string, description: string, selector: string, autosubmit: boolean, allowSensitive?: boolean}} FormTool
 * @typedef {{tools: Tool[], formTools: FormTool[], pollInterval: number, analytics?: boolean}} Config
 * @typedef {(args: object, context?: {signal?: AbortSignal, toolgate?: object}) => Promise<unknown>} Execute
 * @typedef {{tool: string, ms?: number, error?: string}} Reported
 */

/**
 * How old the page's config is.
 * @typedef {object} Freshness
 * @property {() => boolean} isStale whether it has to be checked before a tool runs
 * @property {() => Promise<unknown>} refresh settles once it has been, or the gateway has had time enough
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
  const MAX_CONFIG_AGE = 60 * SECOND;
  const MAX_CHECK_WAIT = 5 * SECOND;
  const REPORT_DELAY = 5 * SECOND;
  const LOST_CALL_AGE = 600 * SECOND;
  const MAX_REPORTED = 100;
  const CHANGED = { error: 'This tool was just changed or removed, and has not run.' };
  const SUBMITTED = {
    submitted: true,
    message: 'The page is handling the form. Check the page for the outcome before submitting again.',
  };
  // Matches the type, autocomplete, name or id of a control that takes a password, a one-time code or a card.
  const SENSITIVE = /passw|one-time-code|\bcc-|(card|\bcc).?(num|no\b)|credit.?card|(\b|_|card)(cvv|cvc|csc)/i;

  const tag = document.currentScript;
  if (!(tag instanceof HTMLScriptElement)) return;
  const { site = '', debug } = tag.dataset;
  /** @type {(...parts: unknown[]) => void} */
  const log = (...parts) => debug === undefined || console.info('[toolgate]', ...parts);
  // Relative to the snippet, so that a proxy or CDN can serve both under any prefix.
  const base = new URL(`api/sites/${encodeURIComponent(site)}/`, tag.src || location.href).href;

  /**
   * With a body that is a string, and no header of ours, a request needs no preflight.
   * @param {string} path
   * @param {RequestInit} options
   */
  const send = (path, options) => fetch(base + path, { credentials: 'omit', referrerPolicy: 'no-referrer', ...options });

  /** What waits to be reported. @type {Set<Reported>} */
  const unreported = new Set();
  /** The calls among those that have not ended. @type {Set<Reported>} */
  const running = new Set();
  let mayReport = false;
  let reportTimer = 0;

  function sendReport() {
    reportTimer = 0;
    const batch = [...unreported].filter((event) => !running.has(event) && unreported.delete(event));
    if (batch.length) send('reports', { method: 'POST', body: JSON.stringify(batch), keepalive: true }).catch(log);
  }

  /** @param {Reported} event */
  function report(event) {
    if (mayReport && unreported.size < MAX_REPORTED) unreported.add(event);
    reportTimer ||= setTimeout(sendReport, REPORT_DELAY);
    return event;
  }

  /**
   * Reports a call with its time and the name of its error, or as a success if it leaves the page.
   * @template T
   * @param {string} tool
   * @param {() => T} run
   */
  async function reportCall(tool, run) {
    const startedAt = performance.now();
    const event = report({ tool, ms: 0 });
    running.add(event);
    try {
      return await run();
    } catch (error) {
      event.error = String(/** @type {Error | undefined} */ (error)?.name).slice(0, 30);
      throw error;
    } finally {
      event.ms = Math.round(performance.now() - startedAt);
      running.delete(event);
      reportTimer ||= setTimeout(sendReport, REPORT_DELAY);
    }
  }

  /** The idempotency keys of the calls whose responses were lost, by tool and arguments. @type {Map<string, string>} */
  const lostCalls = new Map();

  /**
   * An integer that a number cannot hold, such as an id, becomes a string of its digits.
   * @param {string} text
   */
  const parse = (text) =>
    JSON.parse(text, (_, value, /** @type {{source?: string} | undefined} */ context = undefined) =>
      Math.abs(typeof value === 'number' ? value : 0) > Number.MAX_SAFE_INTEGER ? (context?.source ?? value) : value,
    );

  /**
   * Calls one of the site's tools that have `calls`. A repeat of a lost call has the same key, so it does not act twice.
   * @param {string} name
   * @param {object | undefined} args
   * @param {AbortSignal | undefined} signal
   */
  async function callGateway(name, args, signal) {
    const body = JSON.stringify(args ?? {});
    const call = name + body;
    const lostKey = lostCalls.get(call);
    const key = lostKey ?? crypto.randomUUID();
    lostCalls.delete(call);
    let result;
    let isLost = true;
    try {
      const response = await send(`tools/${name}/call?idempotency_key=${key}`, { method: 'POST', body, signal });
      result = parse(await response.text());
      // A repeat that is turned away has not collected anything. One that is told again of an unknown outcome has.
      isLost = lostKey ? [408, 409, 429, 503].includes(response.status) : result.error?.code === 'OUTCOME_UNKNOWN';
    } finally {
      if (isLost) {
        lostCalls.set(call, key);
        setTimeout(() => lostCalls.get(call) === key && lostCalls.delete(call), LOST_CALL_AGE);
      }
    }
    const { error, content, structuredContent } = result;
    if (error) throw Object.assign(new Error(error.message), error, { name: 'CALL_FAILED' });
    const text = content?.length === 1 ? content[0].text : undefined;
    try {
      return structuredContent ?? parse(text);
    } catch {
      return text ?? { content };
    }
  }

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
       * @param {Freshness} config
       */
      label(form, tool, signal, config) {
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
        let isChecking = false;
        let isRepeating = false;
        /** @type {Promise<unknown> | undefined} */
        let response;
        const submitAgain = async (/** @type {HTMLElement | null} */ submitter) => {
          isChecking = true;
          await config.refresh();
          isChecking = false;
          if (signal.aborted) return CHANGED;
          response = undefined;
          isRepeating = true;
          try {
            // While the agent's call is open, the browser takes this for the agent's submission too.
            HTMLFormElement.prototype.requestSubmit.call(form, submitter);
          } finally {
            isRepeating = false;
          }
          return response ? ((await response) ?? SUBMITTED) : CHANGED;
        };
        const onSubmit = (/** @type {SubmitEvent} */ submit) => {
          const event = /** @type {AgentSubmit} */ (submit);
          if (event.target !== form) return;
          // If the event is cancelled already, an earlier handler may have responded, and no API reveals whether it did.
          const isAgents = event.agentInvoked && !event.defaultPrevented;
          if (isChecking || (isAgents && config.isStale() && !isRepeating)) {
            // An event cannot wait for the check, so the form is submitted once after it, however often a visitor clicks meanwhile.
            event.preventDefault();
            event.stopImmediatePropagation();
            if (!isChecking) response = submitAgain(event.submitter);
            if (isAgents && response) event.respondWith(response);
          } else if (isAgents) {
            response = reportCall(tool.name, () => respondTo(event));
            response.catch(log);
          } else if (isRepeating) {
            response = Promise.resolve();
          }
        };
        addEventListener('submit', onSubmit, { capture: true, signal });
      },
    };

    /**
     * An AJAX form cancels its submit event, and often resets itself. The browser reports either to the agent as a
     * failure, which invites a second submission. Only this one event is patched, and the page's own response wins.
     * @param {AgentSubmit} event
     * @returns {Promise<unknown>} the response
     */
    async function respondTo(event) {
      const { target: form, preventDefault, respondWith } = event;
      const dispatch = new AbortController();
      const { signal } = dispatch;

      /** @type {Promise<unknown> | undefined} */
      let response;
      event.respondWith = (result) => {
        respondWith.call(event, result);
        response = result;
      };
      const respond = () => {
        if (!response && event.defaultPrevented && event.eventPhase) event.respondWith(Promise.resolve(SUBMITTED));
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

      await new Promise((resolve) => setTimeout(resolve));
      dispatch.abort();
      return response;
    }
  }

  /**
   * 32-bit FNV-1a of the UTF-16 units. The gateway lets a module be cached permanently only under this version.
   * @param {string} code
   */
  function moduleVersion(code) {
    let hash = 0x811c9dc5;
    for (let at = 0; at < code.length; at++) hash = Math.imul(hash ^ code.charCodeAt(at), 0x01000193);
    return `2.${(hash >>> 0).toString(16)}`;
  }

  /**
   * Registers a tool until `signal` aborts. Its code is imported, as evaluating text would need `unsafe-eval`.
   * @param {WebMcp} webMcp
   * @param {Tool} tool
   * @param {AbortSignal} signal
   * @param {Freshness} config
   */
  async function addTool(webMcp, tool, signal, config) {
    const { name, executeJs = '' } = tool;
    const hasCode = 'executeJs' in tool;
    const url = `${base}tools/${tool.id}.js?v=${moduleVersion(executeJs)}`;
    /** @type {Promise<{default: Execute}> | undefined} */
    let module;
    // A page remembers a failed import by its URL, so each further attempt has a fragment of its own.
    let fragment = '';
    const load = () =>
      (module ??= import(url + fragment).catch((error) => {
        module = undefined;
        fragment = `#${Math.random()}`;
        report({ tool: name, error: 'CODE_NOT_LOADED' });
        throw error;
      }));

    /** @type {Execute} */
    const execute = async (args, context) => {
      // Earlier drafts cannot cancel a call.
      const cancellation = context?.signal ?? new AbortController().signal;
      /** @type {(name: string, args: object) => Promise<unknown>} */
      const call = (name, args) => callGateway(name, args, cancellation);
      const runCode = async () => (await load()).default(args ?? {}, { signal: cancellation, toolgate: { call } });
      try {
        if (config.isStale()) await config.refresh();
        if (signal.aborted) return CHANGED;
        cancellation.throwIfAborted();
        // The gateway counts the calls that run no code. Polyfills refuse a result that is not JSON.
        return (await (hasCode ? reportCall(name, runCode) : call(name, args))) ?? null;
      } catch (error) {
        log(`${name} failed:`, error);
        return { error: String(/** @type {Error | undefined} */ (error)?.message ?? error) };
      }
    };

    try {
      await webMcp.register(tool, execute, signal);
      log(`${name} is registered`);
      // Loading ahead of the first call keeps the tool working while the gateway is down.
      if (hasCode) load().catch((error) => log(`${name} cannot load its code; does script-src allow ${base}?`, error));
    } catch (error) {
      if (!signal.aborted) report({ tool: name, error: 'REFUSED' });
      log(`${name} is not registered:`, error);
    }
  }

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
   * @param {Freshness} config
   * @returns {() => Promise<void>} searches the page again
   */
  function addFormTool(webMcp, tool, signal, config) {
    /** @type {{form: Element, label: AbortController} | undefined} */
    let current;
    let lastState = '';
    /** @type {Reported} */
    let failure;
    let hasBeenRegistered = false;
    const release = () => {
      current?.label.abort();
      current = undefined;
    };
    signal.onabort = () => {
      release();
      unreported.delete(failure);
    };

    const matching = () => [...document.querySelectorAll(tool.selector)].filter((node) => node.localName === 'form');
    const isFree = (/** @type {Element} */ form) => webMcp.nameOf(form) === null;
    const isAllowed = (/** @type {Element} */ form) => tool.allowSensitive || !isSensitive(form);

    /** @type {() => Promise<[string, string?] | undefined>} its new state, with the kind of error if it is not registered */
    const search = async () => {
      const forms = matching().filter(isAllowed);
      if (current && forms.includes(current.form) && webMcp.nameOf(current.form) === tool.name) return;
      release();
      if (!matching().length) return [`no form matches ${tool.selector}`, 'NO_FORM'];
      if (!forms.length) return ['its form has password or card inputs; see allow_sensitive', 'SENSITIVE_FORM'];
      if (!forms.some(isFree)) return ['its form has a toolname already', 'FORM_TAKEN'];
      // Taking the name off the form later would unregister the page's tool.
      if ((await webMcp.names()).includes(tool.name)) return ['the page has a tool of that name', 'NAME_TAKEN'];
      const form = matching().filter(isAllowed).find(isFree);
      if (!form || current || signal.aborted) return;
      current = { form, label: new AbortController() };
      webMcp.label(form, tool, current.label.signal, config);
      return [tool.selector];
    };

    return async () => {
      const [state, error] = (await search().catch((error) => [`${error}`, 'REFUSED'])) ?? [];
      if (!state || state === lastState || signal.aborted) return;
      lastState = state;
      // A form that appears a moment after its page is no failure.
      unreported.delete(failure);
      hasBeenRegistered ||= !error;
      if (!error) return log(`${tool.name} is registered on ${state}`);
      // Nor is one that goes once it has been used.
      if (!hasBeenRegistered || error !== 'NO_FORM') failure = report({ tool: tool.name, error });
      const message = `${tool.name} is not registered: ${state}`;
      // The site's owner has asked for this tool, and must find out why it is missing without data-debug.
      if (error === 'SENSITIVE_FORM') console.warn('[toolgate]', message);
      else log(message);
    };
  }

  /**
   * @param {WebMcp} webMcp
   * @param {Freshness} config
   * @returns {(config: Pick<Config, 'tools' | 'formTools'>) => Promise<unknown>} makes the page's tools match a config
   */
  function createRegistry(webMcp, config) {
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
        if ('selector' in tool) search = addFormTool(webMcp, tool, controller.signal, config);
        else registrations.push(addTool(webMcp, tool, controller.signal, config));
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
   * Fetches the config for the current path: now, after each navigation, at its interval, and when a tool finds it stale.
   * @param {WebMcp} webMcp
   */
  function pollConfig(webMcp) {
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
    /** @type {Promise<void>} */
    let lastPoll;
    // When the config that the tools have was requested.
    let requestedAt = 0;

    const apply = createRegistry(webMcp, {
      isStale: () => Math.abs(Date.now() - requestedAt) > MAX_CONFIG_AGE && Date.now() > quietUntil,
      refresh: () => Promise.race([pollNow(), new Promise((resolve) => setTimeout(resolve, MAX_CHECK_WAIT))]),
    });

    async function pollNow() {
      if (!request) lastPoll = poll();
      // A navigation replaces the poll.
      for (let awaited; awaited !== lastPoll; ) await (awaited = lastPoll);
    }

    function schedule() {
      clearTimeout(timer);
      // An agent may work in a background tab, so even there each path's config is requested once.
      if (request || (document.hidden && hasRequested)) return;
      const wait = Math.max(dueAt, quietUntil) - Date.now();
      if (wait > 0) {
        timer = setTimeout(schedule, wait);
      } else {
        lastPoll = poll();
        if (!hasConfig) webMcp.expect(lastPoll).catch(log);
      }
    }

    async function poll() {
      const current = (request = new AbortController());
      const deadline = setTimeout(() => current.abort(), REQUEST_TIMEOUT);
      const isStale = () => {
        checkPath();
        return request !== current;
      };
      const startedAt = Date.now();
      let wait, applied;
      hasRequested = true;
      try {
        // With `no-cache` the browser itself adds If-None-Match, whatever max-age says.
        // Setting that header here would cost a preflight request.
        const response = await send(`config?path=${encodeURIComponent(path)}`, {
          cache: 'no-cache',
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
        mayReport = config.analytics !== false;
        if (!mayReport) unreported.clear();
        requestedAt = startedAt;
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
    document.addEventListener('visibilitychange', () => {
      sendReport();
      schedule();
    });
    addEventListener('pagehide', () => {
      running.clear();
      sendReport();
    });
    restart();
  }

  async function start() {
    if (!site) return log('the script tag has no data-site');
    const started = Symbol.for(`toolgate:${site}`);
    if (started in window) return log('the snippet is on this page already');
    Object.defineProperty(window, started, { value: true });

    // An async script can run before a deferred polyfill that precedes it in the page.
    if (!findWebMcp() && document.readyState !== 'complete') {
      await new Promise((resolve) => addEventListener('load', resolve, { once: true }));
    }
    const webMcp = findWebMcp();
    if (webMcp) pollConfig(webMcp);
    else log('this browser has no WebMCP, or the page is not a secure context');
  }

  start().catch(log);
})();
