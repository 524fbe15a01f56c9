"""The Ray Serve application that runs a team: its deployments, their replicas and the calls between them."""
