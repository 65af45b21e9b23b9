"""What runs in Oarlock's pods: training, routing, engines and adapters."""
