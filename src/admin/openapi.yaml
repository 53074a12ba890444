# The parts of the admin API's document that routes share. `openapi.rs` adds the paths and the config's schemas.
openapi: 3.1.0
info:
  title: toolgate admin API
  description: A resource's JSON is its part of the config file. A write answers once this replica serves the change.
servers: [{url: /admin/v1}]
security: [{token: []}]
paths: {}
components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: "The admin token, or a workspace key"}
  parameters:
    in_path_ws: {name: ws, in: path, required: true, description: The workspace's slug or id, schema: {type: string}}
    in_path_name: {name: name, in: path, required: true, description: Its slug or id, schema: {type: string}}
    in_path_path: {name: path, in: path, required: true, description: The file's name, schema: {type: string}}
    limit: {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 1000, default: 100}}
    cursor: {name: cursor, in: query, description: The `next_cursor` of the page before, schema: {type: string}}
    dry_run: {name: dry_run, in: query, description: Say what would change and change nothing, schema: {type: boolean}}
    prune: {name: prune, in: query, description: Delete what the body does not name, schema: {type: boolean}}
    purge: {name: purge, in: query, description: "Erase what is deleted now, with its data, so that it cannot be restored", schema: {type: boolean}}
    force: {name: force, in: query, description: Let the file win where it and a person have changed the same thing, schema: {type: boolean}}
    reset: {name: reset, in: query, description: "Let the file win everywhere, also over what only a person has changed", schema: {type: boolean}}
    refresh: {name: refresh, in: query, description: Fetch specs from their URLs again, schema: {type: boolean}}
    if_version: {name: if_version, in: query, description: "The `version` that it must still have, or `none` for a new one", schema: {type: string}}
    schema: {name: schema, in: query, description: A tool whose `input_schema` is wanted, schema: {type: string}}
    path: {name: path, in: query, description: A page's path, schema: {type: string, default: /}}
    status: {name: status, in: query, description: "Such as `pending`; for calls `success`, `error`, a failure's code or an upstream's HTTP status", schema: {type: string}}
    search: {name: search, in: query, description: Text that a lead holds, schema: {type: string}}
    key: {name: key, in: query, required: true, description: The lead's key, schema: {type: string}}
    prefix: {name: prefix, in: query, description: The start of the names, schema: {type: string}}
    agent: {name: agent, in: query, description: An agent's slug or id, schema: {type: string}}
    tool: {name: tool, in: query, description: A tool's full name, schema: {type: string}}
    session: {name: session, in: query, description: A session's id, schema: {type: string}}
    since: {name: since, in: query, schema: {type: string, format: date-time}}
    until: {name: until, in: query, description: Exclusive, schema: {type: string, format: date-time}}
    by: {name: by, in: query, schema: {enum: [tool, hour, day]}}
  requestBodies:
    config:
      required: true
      content: {application/json: {schema: {$ref: "#/components/schemas/config"}}}
    patch:
      description: A JSON merge patch
      required: true
      content: {application/json: {schema: {type: object}}}
    file:
      required: true
      content: {application/octet-stream: {schema: {type: string, format: binary}}}
    csv:
      required: true
      content: {text/plain: {schema: {type: string, description: CSV with a header row}}}
    key:
      required: true
      content:
        application/json:
          schema:
            type: object
            required: [scope]
            additionalProperties: false
            properties:
              scope: {enum: [agent, builder, workspace]}
              agent: {type: string, description: For the scope `agent` alone}
    top_up:
      required: true
      content:
        application/json:
          schema:
            type: object
            required: [amount_cents, idempotency_key]
            additionalProperties: false
            properties:
              amount_cents: {$ref: "#/components/schemas/cents"}
              idempotency_key: {type: string, minLength: 1, maxLength: 200}
    call:
      required: true
      content:
        application/json:
          schema:
            type: object
            required: [name]
            additionalProperties: false
            properties: {name: {type: string}, arguments: {type: object}}
    accepted:
      required: true
      content:
        application/json:
          schema:
            type: object
            additionalProperties: false
            properties:
              changes: {type: array, items: {type: string}, description: The ids of those that were reviewed}
              all: {type: boolean, description: In place of `changes`}
    reason:
      content:
        application/json:
          schema: {type: object, additionalProperties: false, properties: {reason: {type: string}}}
    answer:
      required: true
      content:
        application/json:
          schema: {type: object, required: [answer], additionalProperties: false, properties: {answer: {type: string}}}
  responses:
    object:
      description: What was read or written
      content: {application/json: {schema: {type: object}}}
    page:
      description: One page
      content:
        application/json:
          schema:
            type: object
            required: [items, next_cursor]
            properties:
              items: {type: array, items: {type: object}}
              next_cursor: {type: [string, "null"]}
    csv:
      description: A header row, and a row for each item
      content: {text/csv: {schema: {type: string}}}
    file:
      description: The file's bytes
      content: {"*/*": {schema: {type: string, format: binary}}}
    error:
      description: A refusal
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error:
                type: object
                required: [code, message]
                properties:
                  code: {type: string}
                  message: {type: string}
                  problems:
                    type: array
                    items: {type: object, properties: {path: {type: string}, message: {type: string}}}
