# The less usual ways to write a config, which Nomad accepts too.

job "forms" {
  task "t" {
    driver = "paddock"

    config {
      entrypoint = []
      command    = "echo"
      args       = ["$$${HOME}", "%%%{x}", "$HOME", "$$", 7, 1.5, true, "é\n"]
      work_dir   = null
      privileged = "false"

      egress = {
        allow           = ["A.Test"]
        deny            = ["b.a.test"]
        max_connections = "70"
        rule            = [for host in ["c.test", "d.test"] : { host = host, methods = ["GET"] }]
      }
      limits = merge({ pids = 64 }, { timeout = "1d" })

      audit { level = "full" }
      syscalls { deny = ["chmod"] }
    }
  }
}
