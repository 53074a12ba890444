data_apis:
  w: &w {openapi: {text: x}, cost_cents: 0.5, auth: {type: api_key, in: query, secret: s}, headers: {A: {secret: b}}}
workspaces:
  a:
    connections: {c: {<<: *w, overrides: {op: {name: n, select: [a.b]}}, rate_limit: {per_second: 1e3}}}
    agents: {b: {tools: ["x*"], enabled: no}}
    sites: {s: {tools: [{name: t, description: d, execute_js: "return 1", hints: {read_only: auto}}]}}
