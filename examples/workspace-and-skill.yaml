# An agent with the workspace database, memory, and a skill: a TypeScript module that calls the agent's API tools.
#   TICKETS_KEY=... toolgate apply examples/workspace-and-skill.yaml
workspaces:
  research:
    connections:
      tickets:
        openapi: {file: specs/tickets.yaml}
        auth: {type: api_key, secret: {env: TICKETS_KEY}}
    skills:
      count_open:
        description: Count a project's open tickets
        input_schema: {type: object, required: [project], properties: {project: {type: string}}}
        source: {file: skills/count-open.ts}
    agents:
      analyst:
        tools: [connection_tickets_list_tickets]
        workspace_db: {enabled: true}
        memory_enabled: true
        code_execution: {enabled: true, skills: [count_open]}
