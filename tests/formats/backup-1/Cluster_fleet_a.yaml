{"apiVersion":"cluster.x-k8s.io/v1","kind":"Cluster","metadata":{"name":"a","namespace":"fleet","uid":"Cluster-a"},"spec":{"paused":true}}
