# Every parameter style and kind of body, for the fuzz target of the request builder.
openapi: 3.1.0
paths:
  /simple/{a}/{b}.json:
    get:
      parameters:
        - {name: a, in: path, schema: {type: integer}}
        - {name: b, in: path, explode: true, schema: {type: array}}
        - {name: c, in: query, style: deepObject, schema: {type: object, additionalProperties: {type: integer}}}
        - {name: d, in: header, schema: {}}
  /styled/{a}/{b}:
    get:
      parameters:
        - {name: a, in: path, style: label, schema: {type: string}}
        - {name: b, in: path, style: matrix, explode: true, schema: {}}
        - {name: c, in: query, style: pipeDelimited, schema: {}}
        - {name: d, in: cookie, schema: {}}
  /joined/{a}{d}:
    post:
      parameters: [{name: c, in: query, content: {application/json: {}}}]
      requestBody: {content: {application/json: {schema: {properties: {n: {type: number, multipleOf: 0.1}}}}}}
  /form:
    post:
      requestBody: {content: {application/x-www-form-urlencoded: {encoding: {m: {style: deepObject}}}}}
  /multipart:
    post:
      requestBody: {content: {multipart/form-data: {schema: {properties: {file: {type: string, format: binary}}}}}}
  /bytes:
    put:
      requestBody: {content: {image/*: {}}}
