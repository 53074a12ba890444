# The config file in its plain spelling. A test holds its keys against those that the reader asks for.
$schema: https://json-schema.org/draft/2020-12/schema
title: toolgate config
$ref: "#/$defs/config"
$defs:
  config:
    type: object
    additionalProperties: false
    properties:
      data_apis:
        description: APIs that the operator pays for and resells
        propertyNames: &slug {$ref: "#/$defs/slug"}
        type: object
        additionalProperties: {$ref: "#/$defs/data_api"}
      workspaces: {type: object, propertyNames: *slug, additionalProperties: {$ref: "#/$defs/workspace"}}

  slug: {type: string, pattern: "^[a-z][a-z0-9_-]{0,62}$", examples: [name]}
  cents: {type: number, minimum: 0, maximum: 1000000000000, description: With at most four decimals}
  url: {type: string, pattern: "^https?://", examples: ["https://api.example"]}
  patterns:
    type: array
    items: {type: string, pattern: "^[a-z0-9_*]{1,128}$", description: "A tool's name, in which `*` is any run of characters"}
  seconds: {type: integer, minimum: 1, maximum: 55, default: 30}
  local_file:
    type: object
    required: [file]
    additionalProperties: false
    properties: {file: {type: string, description: Relative to the config file}}
  local_variable:
    type: object
    required: [env]
    additionalProperties: false
    properties: {env: {type: string}}
  secret:
    anyOf: [{type: string}, {$ref: "#/$defs/local_variable"}, {$ref: "#/$defs/local_file"}]
  code:
    anyOf: [{type: string, description: A TypeScript module}, {$ref: "#/$defs/local_file"}]
  rate_limit:
    type: object
    description: A token bucket on each replica
    required: [per_second]
    additionalProperties: false
    properties:
      per_second: {type: number, minimum: 0.001, maximum: 1000000000}
      burst: {type: integer, minimum: 1, maximum: 1000000000, description: By default two seconds' worth}

  workspace:
    type: [object, "null"]
    additionalProperties: false
    properties:
      data_apis: {type: array, items: *slug, description: Those that its agents may pick from}
      features: {type: array, items: {enum: [prospector]}}
      low_credits_cents: &cents {$ref: "#/$defs/cents"}
      quotas:
        type: object
        additionalProperties: false
        properties:
          database_mb: {type: integer, minimum: 0, maximum: 4294967295, default: 1024}
          files_mb: {type: integer, minimum: 0, maximum: 4294967295, default: 10240}
      connections: {type: object, propertyNames: *slug, additionalProperties: {$ref: "#/$defs/connection"}}
      mcp_servers: {type: object, propertyNames: *slug, additionalProperties: {$ref: "#/$defs/mcp_server"}}
      skills: {type: object, propertyNames: *slug, additionalProperties: {$ref: "#/$defs/skill"}}
      agents: {type: object, propertyNames: *slug, additionalProperties: {$ref: "#/$defs/agent"}}
      sites: {type: object, propertyNames: *slug, additionalProperties: {$ref: "#/$defs/site"}}
      webhooks: {type: object, propertyNames: *slug, additionalProperties: {$ref: "#/$defs/webhook"}}
      lead_lists: {type: object, propertyNames: *slug, additionalProperties: {$ref: "#/$defs/lead_list"}}

  data_api: {$ref: "#/$defs/connection"}
  connection:
    type: object
    required: [openapi]
    additionalProperties: false
    properties:
      openapi: {$ref: "#/$defs/spec"}
      base_url: &url {$ref: "#/$defs/url"}
      allowed_hosts: {type: array, items: {type: string}, description: Other servers of the spec that may be sent the credentials}
      auth: &auth {$ref: "#/$defs/auth"}
      headers: &headers
        type: object
        additionalProperties:
          anyOf:
            - {type: string}
            - {type: object, additionalProperties: false, properties: {secret: &secret {$ref: "#/$defs/secret"}}}
      cost_cents: *cents
      timeout_seconds: &seconds {$ref: "#/$defs/seconds"}
      rate_limit: &rate {$ref: "#/$defs/rate_limit"}
      max_concurrency: &concurrency {type: integer, minimum: 1, maximum: 1000000}
      overrides: &overrides {type: object, additionalProperties: {$ref: "#/$defs/override"}}
  spec:
    anyOf:
      - {type: object, required: [url], additionalProperties: false, properties: {url: *url}}
      - {type: object, required: [inline], additionalProperties: false, properties: {inline: {type: object}}}
      - {type: object, required: [text], additionalProperties: false, properties: {text: {type: string}}}
      - {$ref: "#/$defs/local_file"}
  mcp_server:
    type: object
    required: [url]
    additionalProperties: false
    properties:
      url: *url
      prefix: {type: string, pattern: "^[a-z0-9_-]{0,40}$", description: In place of the slug in tools' names}
      pinning: {type: boolean, default: true, description: Changed tools wait until a person accepts them}
      repair_schemas: {type: boolean, default: true}
      refresh_seconds: {type: integer, minimum: 1, maximum: 86400, default: 300}
      auth: *auth
      headers: *headers
      cost_cents: *cents
      timeout_seconds: *seconds
      rate_limit: *rate
      max_concurrency: *concurrency
      overrides: *overrides
  auth:
    anyOf:
      - {type: object, required: [type], additionalProperties: false, properties: {type: {const: none}}}
      - {type: object, required: [type], additionalProperties: false, properties: {type: {const: bearer}, secret: *secret}}
      - type: object
        required: [type]
        additionalProperties: false
        properties: {type: {const: basic}, username: {type: string}, secret: *secret}
      - type: object
        required: [type]
        additionalProperties: false
        properties: {type: {const: api_key}, in: {enum: [header, query, cookie]}, name: {type: string}, secret: *secret}
      - type: object
        required: [type]
        additionalProperties: false
        properties:
          type: {const: oauth2}
          client_id: {type: string}
          secret: *secret
          flow: {enum: [client_credentials, authorization_code]}
          scopes: {type: array, items: {type: string}}
          token_url: *url
          authorization_url: *url
          client_auth: {enum: [basic, body]}
          params: {type: object, additionalProperties: {type: string}}
  override:
    type: object
    additionalProperties: false
    properties:
      name: {type: string, pattern: "^[a-z0-9_]+$", description: What follows the source's prefix}
      description: {type: string}
      arguments: {type: object, description: Values to fix and hide from the model}
      annotations:
        type: object
        additionalProperties: false
        properties: {read_only: &flag {type: boolean}, destructive: *flag, idempotent: *flag, open_world: *flag}
      cost_cents: *cents
      timeout_seconds: *seconds
      select: {type: array, items: {type: string}, description: Dotted paths of the fields to keep in a JSON result}
      allow_undeclared_fields: {type: boolean, description: "Sends fields that the schema lacks, even those that look like mistakes"}

  agent:
    type: [object, "null"]
    additionalProperties: false
    properties:
      tools: &patterns {$ref: "#/$defs/patterns"}
      exclude_tools: *patterns
      always_ask: *patterns
      approval_wait_seconds: {type: integer, minimum: 0, maximum: 45, default: 3}
      approval_expiry_seconds: {type: integer, minimum: 1, maximum: 2592000, default: 86400}
      budget: {type: object, additionalProperties: false, properties: {cents_per_day: *cents, cents_per_month: *cents}}
      rate_limit: *rate
      tool_search: {type: boolean, description: "Lists two tools that find and call the picked ones, in their place"}
      workspace_db:
        type: object
        additionalProperties: false
        properties:
          enabled: *flag
          read_only: *flag
          allow_apply_migration: &usual {type: boolean, default: true}
          timeout_seconds: *seconds
      files:
        type: object
        additionalProperties: false
        properties:
          read: {type: array, items: {type: string}, description: "Patterns such as `reports/*`; by default all files"}
          write: {type: array, items: {type: string}, description: "Names that it may create and replace; by default new ones, and its own"}
      code_execution:
        type: object
        additionalProperties: false
        properties: {enabled: *flag, skills: {type: array, items: *slug}}
      memory_enabled: *flag
      observability_enabled: *flag
      record_payloads: {type: boolean, description: Keeps the start of arguments and results in the usage log}
      enabled: *usual
  skill:
    type: object
    required: [description, source]
    additionalProperties: false
    properties:
      description: {type: string}
      source: {$ref: "#/$defs/code"}
      input_schema: {type: object}
      timeout_seconds: *seconds

  site:
    type: [object, "null"]
    additionalProperties: false
    properties:
      poll_interval: {type: integer, minimum: 1, maximum: 86400, default: 300}
      rate_limit: *rate
      tools:
        type: array
        items:
          type: object
          required: [name, description, execute_js]
          additionalProperties: false
          properties:
            name: {type: string}
            description: {type: string}
            path: &path {type: string, description: "The pages that have it, such as `/products/**`; by default all"}
            input_schema: {type: object}
            execute_js: {type: string, description: The body of an async function of `args`}
            exposed_to: {type: array, items: {type: string}}
            hints:
              type: object
              additionalProperties: false
              properties: {read_only: &hint {enum: [auto, true, false]}, consequential: *hint, untrusted_content: *hint}
            enabled: *usual
      form_tools:
        type: array
        items:
          type: object
          required: [name, description, selector]
          additionalProperties: false
          properties:
            name: {type: string}
            description: {type: string}
            selector: {type: string}
            autosubmit: *flag
            allow_sensitive: {type: boolean, description: Offers the form even if it has password or card inputs}
            path: *path
            enabled: *usual

  webhook:
    type: object
    additionalProperties: false
    properties:
      url: {$ref: "#/$defs/secret", examples: ["https://hooks.example/toolgate"]}
      secret: {$ref: "#/$defs/secret", description: Made for you if left out, examples: [whsec_AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA]}
      format: {enum: [json, slack]}
      include_arguments: {type: boolean, description: Puts a held call's arguments in its notice}
      events:
        type: array
        items:
          enum: [approval.pending, escalation.pending, config_request.pending, proposal.pending, tools.changed, source.unauthorized, budget.spent, credits.low, agent.message]
  lead_list:
    type: object
    required: [key_field]
    additionalProperties: false
    properties:
      description: {type: string}
      tool: {type: string, description: The tool whose result fills the list}
      arguments: {type: object}
      items: {type: string, description: The dotted path to the leads in the result}
      fields: {type: object, additionalProperties: {type: string}}
      key_field: {type: string}
      skip_keyless: *flag
