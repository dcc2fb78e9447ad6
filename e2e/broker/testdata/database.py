"""Uses a database through psycopg, with no password. Each value has the word confidential, or the number 987654."""

# mypy: disable-error-code="import-not-found"

import threading

import psycopg

for mode in ("require", "verify-full"):
    psycopg.connect("host=db.test dbname=orders", sslmode=mode).close()
# These two need a recent libpq, which psycopg brings along.
psycopg.connect("host=db.test dbname=orders sslmode=require sslnegotiation=direct max_protocol_version=latest").close()

with psycopg.connect("host=db.test dbname=orders") as db:
    db.cursor().executemany("insert into items values (%s, %s)", [(i, "confidential") for i in range(100, 110)])
    with db.cursor().copy("copy items from stdin") as copy:
        copy.write_row((987654, "confidential"))
    db.commit()
    print("psycopg counts", db.execute("select count(*) from items where name = %s", ["confidential"]).fetchone())

    try:
        db.execute("insert into items values (%s, %s)", [987654, "confidential"])
    except psycopg.errors.UniqueViolation as error:
        print("psycopg is told:", error.diag.message_detail)
        db.rollback()

    done = threading.Event()

    def cancel() -> None:
        while not done.wait(0.2):
            db.cancel_safe()

    threading.Thread(target=cancel).start()
    try:
        db.execute("select pg_sleep(987654)")
    except psycopg.errors.QueryCanceled:
        print("psycopg cancels")
    finally:
        done.set()
        db.close()
