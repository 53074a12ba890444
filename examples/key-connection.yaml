# A workspace calls an API with its own API key. Overrides restrict the tools to one project.
#   TICKETS_KEY=... toolgate apply examples/key-connection.yaml
workspaces:
  acme:
    connections:
      tickets:
        openapi: {file: specs/tickets.yaml}
        auth: {type: api_key, secret: {env: TICKETS_KEY}} # the header's name comes from the spec
        rate_limit: {per_second: 5}
        overrides:
          listTickets:
            arguments: {project: support}
            select: [tickets.id, tickets.title]
          PostTickets:
            name: open_ticket
            arguments: {body.project: support}
    agents:
      support:
        tools: ["connection_tickets_*"]
        exclude_tools: [connection_tickets_delete_ticket]
