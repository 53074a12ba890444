openapi: 3.1.0
info: {title: Demo shop, version: "1"}
security: [{key: []}]
paths:
  /api/products:
    get:
      operationId: searchProducts
      summary: Search the products
      parameters:
        - {name: query, in: query, description: Words in the product's name, schema: {type: string}}
        - {name: max_price_cents, in: query, schema: {type: integer, minimum: 0}}
      responses: {200: {description: The matching products}}
  /api/products/{id}:
    get:
      operationId: getProduct
      summary: Read one product
      parameters: [{name: id, in: path, required: true, schema: {type: string}}]
      responses: {200: {description: The product}}
  /api/stock/{id}:
    get:
      operationId: getStock
      summary: Say how many of a product are in stock, by the product's id
      parameters: [{name: id, in: path, required: true, schema: {type: string, examples: [kettle]}}]
      responses: {200: {description: The stock}}
  /api/orders:
    get:
      operationId: listOrders
      summary: List the latest orders
      responses: {200: {description: The orders}}
    post:
      operationId: createOrder
      summary: Place an order
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [items]
              properties:
                email: {type: string, format: email}
                items:
                  type: array
                  minItems: 1
                  items:
                    type: object
                    required: [product_id, quantity]
                    properties:
                      product_id: {type: string}
                      quantity: {type: integer, minimum: 1, maximum: 99}
      responses: {201: {description: The order}}
  /api/orders/{id}:
    parameters: [{name: id, in: path, required: true, schema: {type: integer}}]
    get:
      operationId: getOrder
      summary: Read one order
      responses: {200: {description: The order}}
    delete:
      operationId: cancelOrder
      summary: Cancel an order
      responses: {200: {description: The cancelled order}}
components:
  securitySchemes:
    key: {type: apiKey, in: header, name: X-Shop-Key}
