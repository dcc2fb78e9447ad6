credential "leased" {
  protocol = "postgres"
  hosts    = ["db.test"]
  vault {
    path    = "database/creds/agents"
    dynamic = "read"
  }
}

# The administrator wrote this one's role, with no revocation statements and a short lease.
credential "short-lived" {
  protocol = "postgres"
  hosts    = ["db.test"]
  database = "orders"
  vault {
    path    = "database/creds/brief"
    dynamic = "read"
  }
}

credential "static" {
  protocol = "postgres"
  hosts    = ["db.test"]
  database = "orders"
  vault { path = "database/static-creds/app" }
}

credential "stored" {
  protocol = "postgres"
  hosts    = ["db.test"]
  database = "orders"
  vault { path = "secret/databases/app" }
}

profile "databases" {
  namespaces  = ["databases"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:/run/images/*"]
  credentials = ["leased", "short-lived", "static", "stored"]
}
