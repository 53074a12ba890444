openapi: 3.0.3
info: {title: One operation that cannot become a tool, version: "1"}
paths:
  /sound:
    get:
      responses:
        "200": {description: Done}
  /broken:
    get:
      parameters:
        - $ref: "#/components/parameters/Missing"
      responses:
        "200": {description: Done}
