apiVersion: apps/v1
kind: Deployment
metadata:
  name: reprise-worker
spec:
  template:
    spec:
      containers:
        - name: reprise
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - { name: REPRISE_KV_EVENTS, value: "tcp://*:5557" }
            - { name: REPRISE_KV_EVENTS_POD, value: "$(POD_IP):8000" }
          ports:
            - { name: kv-events, containerPort: 5557 }
