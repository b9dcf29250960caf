{"apiVersion":"cluster.x-k8s.io/v1","kind":"Cluster","metadata":{"name":"b","namespace":"fleet","uid":"Cluster-b"},"spec":{"paused":true}}
