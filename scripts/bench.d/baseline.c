/* baseline KEY COMMAND...: the least that a libpq program can do to run a command under a lock. */
#include <libpq-fe.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    char sql[64];
    int status = 0;
    if (argc < 3) return 64;
    snprintf(sql, sizeof sql, "SELECT pg_advisory_lock(%s)", argv[1]);
    PGconn *connection = PQconnectdb("");
    if (PQresultStatus(PQexec(connection, sql)) != PGRES_TUPLES_OK) return 69;
    if (fork() == 0) {
        execvp(argv[2], argv + 2);
        _exit(127);
    }
    wait(&status);
    PQfinish(connection);
    return WEXITSTATUS(status);
}
