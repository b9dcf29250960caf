# The fields of format 1 that describe a host. Later releases must read this file as it is.
format: 1
providers:
  racks:
    - group: racks.example.com
      kinds: [Blade]
      traits: [exclusive]
      guard: {at: /spec/pausedBy, value: capi-move, unless: {at: /spec/pausedBy}}
      awaits: {annotations: [racks.example.com/status], pause: provider}
      statusAnnotation: racks.example.com/status
      state: {at: /phase, provisioned: [Running], inUse: [{at: /spec/claim}]}
