openapi: 3.1.0
info: {title: Tickets, version: "1"}
servers: [{url: "https://api.tickets.example/v1"}]
paths:
  /tickets:
    get:
      operationId: listTickets
      summary: List tickets
      parameters:
        - {name: project, in: query, required: true, schema: {type: string}}
        - {name: status, in: query, schema: {type: string, enum: [open, closed]}}
      responses: {200: {description: The tickets}}
    post:
      operationId: PostTickets
      summary: Open a ticket
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [project, title]
              properties: {project: {type: string}, title: {type: string}, details: {type: string}}
      responses: {201: {description: The ticket}}
  /tickets/{id}:
    delete:
      operationId: deleteTicket
      summary: Delete a ticket
      parameters: [{name: id, in: path, required: true, schema: {type: integer}}]
      responses: {204: {description: Deleted}}
components:
  securitySchemes:
    key: {type: apiKey, in: header, name: X-Api-Key}
    login:
      type: oauth2
      flows:
        authorizationCode:
          authorizationUrl: https://login.tickets.example/authorize
          tokenUrl: https://login.tickets.example/token
          scopes: {tickets: Read and write tickets}
