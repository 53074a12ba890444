# The demo adds the shop's spec, address and key to both sources.
data_apis:
  catalog:
    auth: {type: api_key}
    cost_cents: 0.5
workspaces:
  demo:
    data_apis: [catalog]
    connections:
      shop:
        auth: {type: api_key}
    agents:
      shopper:
        tools: ["data_catalog_*_product*", connection_shop_create_order]
      support:
        tools: ["connection_shop_*_order*"]
        exclude_tools: [connection_shop_create_order]
    sites:
      shop:
        poll_interval: 60
        tools:
          - name: searchProducts
            description: Search the shop's products by name
            input_schema: {type: object, properties: {query: {type: string}}}
            execute_js: return window.shop.search(args.query)
