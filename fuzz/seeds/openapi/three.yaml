openapi: 3.0.3
servers: [{url: "https://{r}.example/v1", variables: {r: {default: eu}}}]
paths:
  /pets/{id}?x={y}:
    parameters: [{name: id, in: path, schema: {type: integer, enum: [1]}}]
    put:
      operationId: putPet
      description: <p>a &amp; b</p>
      parameters: [{name: "t<", in: query, schema: {type: [string, "null"], pattern: "^a+$", default: a}}]
      requestBody: {content: {multipart/form-data: {schema: {$ref: "#/components/schemas/Pet"}}}}
components:
  schemas:
    Pet: {discriminator: {propertyName: k}, required: [k], properties: {k: {const: 1}, f: {format: binary}}}
    Dog:
      allOf: [{$ref: "#/components/schemas/Pet"}]
      properties:
        age: {minimum: 1, exclusiveMinimum: true, multipleOf: 0.5, nullable: true, oneOf: [{type: number}]}
        pups: {items: {$ref: "#/components/schemas/Dog"}, maxItems: 9, additionalProperties: false}
