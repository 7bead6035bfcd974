// A proxy may serve the API under a path of its own, which only this page's address shows.
const servers = [{ url: new URL(".", location).href.replace(/\/$/, "") }];

fetch("openapi.json")
  .then((reply) => reply.json())
  .then((spec) =>
    SwaggerUIBundle({
      spec: { ...spec, servers },
      dom_id: "#docs",
      deepLinking: true,
      validatorUrl: null,
    }),
  );
