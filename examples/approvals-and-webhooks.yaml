# An agent that can run unattended. Its write calls need a person's approval, and it has a daily budget.
# A chat channel is notified of pending approvals, the agent's questions and a spent budget.
#   TICKETS_KEY=... toolgate apply examples/approvals-and-webhooks.yaml
workspaces:
  helpdesk:
    connections:
      tickets:
        openapi: {file: specs/tickets.yaml}
        auth: {type: api_key, secret: {env: TICKETS_KEY}}
    webhooks:
      chat:
        url: https://chat.example/hooks/toolgate   # or {env: SLACK_WEBHOOK_URL}
        format: slack
        events: [approval.pending, escalation.pending, budget.spent]
    agents:
      support:
        tools: ["connection_tickets_*"]
        always_ask: ["connection_tickets_post_*", "connection_tickets_delete_*"]
        budget: {cents_per_day: 500}
