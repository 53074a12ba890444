# Three things are missing because Prism cannot read them: it misreads `spaceDelimited`, and it crashes on an array
# in a path and on an array header that is left out.
openapi: 3.0.3
info:
  title: Lending library
  description: One operation for each kind of parameter, body and schema.
  version: "1"
servers:
  - url: https://library.invalid/v1
security:
  - token: []
paths:
  /books:
    get:
      operationId: searchBooks
      summary: Search the catalog
      parameters:
        - {name: q, in: query, required: true, schema: {type: string, minLength: 1}}
        - {name: limit, in: query, schema: {type: integer, minimum: 0, exclusiveMinimum: true, maximum: 50}}
        - {name: "page[after]", in: query, schema: {type: string, format: uuid}}
        - {name: repeated, in: query, schema: {$ref: "#/components/schemas/Genres"}}
        - {name: commas, in: query, explode: false, schema: {$ref: "#/components/schemas/Genres"}}
        - {name: pipes, in: query, style: pipeDelimited, explode: false, schema: {$ref: "#/components/schemas/Genres"}}
        - {name: X-Genres, in: header, required: true, schema: {$ref: "#/components/schemas/Genres"}}
        - {name: X-Version, in: header, required: true, schema: {type: string, pattern: "^v[0-9]{2}$"}}
        - {name: language, in: cookie, schema: {type: string, enum: [en, fr]}}
      responses: &ok
        "200": {description: Done}
    post:
      operationId: addBook
      summary: Add a book
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Book"}
      responses: *ok
  /loans:
    get:
      operationId: listLoans
      summary: List the loans of some years
      security:
        - staffKey: []
      parameters:
        - {name: due, in: query, required: true, style: deepObject, explode: true, schema: {$ref: "#/components/schemas/Years"}}
        - {name: made, in: query, required: true, explode: false, schema: {$ref: "#/components/schemas/Years"}}
      responses: *ok
    post:
      operationId: lendBook
      summary: Lend a book
      requestBody:
        required: true
        content:
          application/x-www-form-urlencoded:
            schema:
              type: object
              required: [reader, days]
              properties:
                reader: {type: string, enum: ["Ada & Bo", "C+D=E"]}
                days: {type: integer, minimum: 1, maximum: 28}
                remind: {type: boolean}
      responses: *ok
  /books/{id}:
    parameters:
      - $ref: "#/components/parameters/Id"
    get:
      operationId: getBook
      summary: Read a book's record
      responses: *ok
    patch:
      operationId: editBook
      summary: Change a book's record
      requestBody:
        required: true
        content:
          application/merge-patch+json:
            schema:
              type: object
              required: [condition]
              additionalProperties: false
              properties:
                condition: {type: string, nullable: true, enum: [new, worn, null]}
                subtitle: {type: string, nullable: true}
      responses: *ok
  /books/{id}/cover:
    parameters:
      - $ref: "#/components/parameters/Id"
    get:
      operationId: getCover
      summary: Download a cover
      responses:
        "200":
          description: The cover
          content:
            image/png:
              schema: {type: string, format: binary}
    put:
      operationId: setCover
      summary: Upload a cover
      requestBody:
        required: true
        content:
          image/png:
            schema: {type: string, format: binary}
      responses: *ok
  /books/{id}/note:
    parameters:
      - $ref: "#/components/parameters/Id"
    put:
      operationId: setNote
      summary: Set the librarian's note
      requestBody:
        required: true
        content:
          text/plain:
            schema: {type: string, pattern: "^[a-z]{3,8} [a-z]{3,8}$"}
      responses: *ok
  /scans:
    post:
      operationId: addScan
      summary: Upload a scanned page
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              required: [file, page]
              properties:
                file: {type: string, format: binary}
                page: {type: integer, minimum: 1}
                caption: {type: string}
      responses: *ok
  /shelves:
    put:
      operationId: setShelves
      summary: Replace the tree of shelves
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: array, items: {$ref: "#/components/schemas/Shelf"}}
      responses: *ok
  /shelves/{genre}/{floor}/{room}:
    get:
      operationId: findShelves
      summary: Find the shelves of a genre
      parameters:
        - {name: genre, in: path, required: true, schema: {type: string}}
        - {name: floor, in: path, required: true, style: label, schema: {type: string, enum: [ground, first]}}
        - {name: room, in: path, required: true, style: matrix, schema: {type: string, enum: [east, west]}}
      responses: *ok
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
    staffKey: {type: apiKey, in: header, name: X-Staff-Key}
  parameters:
    Id: {name: id, in: path, required: true, schema: {type: integer}}
  schemas:
    Genres:
      type: array
      minItems: 2
      items: {type: string, enum: [crime, poetry, travel]}
    Years:
      type: object
      required: [from, to]
      properties:
        from: {type: integer}
        to: {type: integer}
    Work:
      type: object
      required: [id, title]
      properties:
        id: {type: integer, readOnly: true}
        title: {type: string}
    Book:
      allOf:
        - $ref: "#/components/schemas/Work"
        - type: object
          required: [pages]
          properties:
            pages: {type: integer, minimum: 1}
            published: {type: string, format: date, nullable: true}
            author:
              oneOf:
                - {type: string}
                - {type: object, required: [surname], properties: {surname: {type: string}}}
    Shelf:
      type: object
      required: [label]
      properties:
        label: {type: string}
        shelves: {type: array, items: {$ref: "#/components/schemas/Shelf"}}
