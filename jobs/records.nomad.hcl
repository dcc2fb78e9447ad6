# Lets `paddock audit`, `report` and `apply` reach and search the records that nodes keep, after
# Nomad has collected their allocations. Run it once in each namespace that has Paddock tasks:
#
#   nomad job run -namespace agents records.nomad.hcl
#
# It serves that namespace's records to whoever has alloc-exec there. In a namespace that
# the policy's operators block names, it serves those of every namespace.

# Clients find the job by this ID.
job "paddock-records" {
  type      = "system"
  node_pool = "all"

  group "records" {
    ephemeral_disk {
      size = 10
    }

    # The plugin answers for this task. It has no process and no sandbox, and opens no port.
    task "records" {
      driver = "paddock"

      config {
        serve_records = true
      }

      logs {
        max_files     = 1
        max_file_size = 1
      }

      resources {
        cpu    = 1
        memory = 10
      }
    }
  }
}
