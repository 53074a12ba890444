# The operator resells an API (a data API) for 0.25 cents per call. The workspace that uses it also adds WebMCP tools
# to its website.
#   TICKETS_KEY=... toolgate apply examples/data-api-and-site.yaml
data_apis:
  tickets:
    openapi: {file: specs/tickets.yaml}
    auth: {type: api_key, secret: {env: TICKETS_KEY}}
    cost_cents: 0.25
workspaces:
  store:
    data_apis: [tickets]
    agents:
      reporter:
        tools: [data_tickets_list_tickets]
        rate_limit: {per_second: 100, burst: 200}
    sites:
      shop:
        tools:
          - name: addToCart
            description: Add a product to the shopping cart
            path: /products/**
            input_schema: {type: object, properties: {productId: {type: string}}}
            execute_js: return window.shop.add(args.productId)
        form_tools:
          - {name: subscribeNewsletter, description: Subscribe an address, selector: "form#newsletter"}
