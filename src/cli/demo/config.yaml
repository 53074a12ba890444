# The demo adds the shop's spec and address to each source, and its key to those that have no `per_user`.
# It gives the site the shop's address as its origin.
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
      shop_own:
        auth: {type: api_key, per_user: true}
    agents:
      assistant:
        tools: ["data_catalog_*_product*", connection_shop_own_create_order]
        sign_in: true
        user_budget: {cents_per_day: 200}
      shopper:
        tools: ["data_catalog_*_product*", connection_shop_create_order]
      storefront:
        tools: [connection_shop_get_stock]
        budget: {calls_per_day: 10000}
      support:
        tools: ["connection_shop_*_order*"]
        exclude_tools: [connection_shop_create_order]
    sites:
      shop:
        poll_interval: 10
        tools:
          - name: searchProducts
            description: Search the shop's products by name and show them. An empty query lists them all.
            input_schema: {type: object, properties: {query: {type: string, examples: [mug]}}}
            execute_js: return window.shop.search(args.query)
          - name: checkStock
            calls: {agent: storefront, tool: connection_shop_get_stock}
          - name: addToCart
            description: Add a product to the cart, by the id that searchProducts gives.
            input_schema:
              type: object
              required: [productId]
              properties:
                productId: {type: string, examples: [kettle]}
                quantity: {type: integer, minimum: 1, maximum: 99, default: 1}
            execute_js: return window.shop.add(args.productId, args.quantity)
          - name: viewCart
            description: Open the cart, where an order can be placed, and return its items and total.
            execute_js: |
              await window.shop.open('/cart')
              return window.shop.cart()
          - name: getProductDetails
            description: Return the product that this page shows.
            path: /products/*
            execute_js: return window.shop.product(location.pathname.split('/')[2])
          - name: removeFromCart
            description: Take a product out of the cart.
            path: /cart
            input_schema:
              type: object
              required: [productId]
              properties: {productId: {type: string, examples: [kettle]}}
            execute_js: return window.shop.remove(args.productId)
          - name: checkout
            description: Place an order for everything in the cart.
            path: /cart
            input_schema:
              type: object
              required: [email]
              properties: {email: {type: string, format: email, examples: [ada@example.com]}}
            execute_js: return window.shop.checkout(args.email)
        form_tools:
          - name: subscribeNewsletter
            description: Subscribe an email address to the shop's newsletter.
            selector: form#newsletter
            autosubmit: true
            path: /
