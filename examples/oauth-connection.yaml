# A connection that uses the OAuth authorization code flow, in which a person grants access once.
# Register <public URL>/oauth/callback with the vendor as the redirect URI, then run:
#   TICKETS_CLIENT_SECRET=... toolgate apply examples/oauth-connection.yaml
#   toolgate connect studio tickets
workspaces:
  studio:
    connections:
      tickets:
        openapi: {file: specs/tickets.yaml}
        auth: # the flow and its endpoints come from the spec
          type: oauth2
          client_id: studio
          secret: {env: TICKETS_CLIENT_SECRET}
          scopes: [tickets]
    agents:
      triage:
        tools: [connection_tickets_list_tickets]
