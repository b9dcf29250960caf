# Every field, relation and trait of format 1. Later releases must read this file as it is.
format: 1
without: [tinkerbell]
providers:
  dns:
    - group: dns.example.com
      kinds: [Record]
      traits: [included, paused-by-annotation, acts-while-paused, slow-to-acknowledge, sleeps-through-unpause]
      references:
        - {at: /spec/login, group: "", kind: Secret, namespace: dns, required: true, relation: needs}
        - {at: /spec/key, kind: Secret, relation: adopts, when: {at: /spec/signed, is: true}}
        - {at: /spec/cluster, group: cluster.x-k8s.io, kind: Cluster, relation: belongs-to}
        - {at: /spec/zoneRef, relation: allocates-from, unless: {at: /spec/type, isNot: A}}
      guard: {at: /spec/keepOnDelete, value: true, unless: {at: /spec/adopted, orEmpty: true}}
      awaits: {annotations: [dns.example.com/paused], when: {at: /spec/zoneRef}}
      statusAnnotation: dns.example.com/status
      createdBefore: [Machine]
      createdAfter: [Zone]
      refuse:
        - {because: is being transferred, remedy: wait, when: {at: /spec/transfer}, unless: {at: /spec/done}}
      namespaceFields: [/spec/ownerNamespace]
      namedAfterNamespace: its host name
    - {group: dns.example.com, kinds: [Zone], traits: [root, always-shared, exclusive, goes-with-claims]}
    - {group: dns.example.com, kinds: [Lock], traits: [made-on-sight, deletable-once-unused, deletable-once-marked]}
    - {group: "*.example.com", kinds: ["*Server"], traits: [left, hosted]}
