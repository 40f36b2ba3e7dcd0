openapi: 3.1.0
info:
  title: Tenure agent
  version: "1"
  description: >-
    What an agent offers the containers of its own pod. A name may hold slashes, sent as they are or as %2F.
    A query parameter that is not listed is refused with 400, except at the root.
servers:
  - url: http://127.0.0.1:4040
paths:
  /:
    get:
      operationId: getLeaderName
      summary: The leader of main, as the retired leader-elector sidecar gave it.
      responses:
        "200":
          description: An answer that names this member is good for 250 ms.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [name]
                properties:
                  name: {type: string, description: Empty if no leader is known.}
  /v1/members:
    get:
      operationId: listMembers
      summary: The group's members.
      responses:
        "200":
          description: As the operator last registered them.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [self, members]
                properties:
                  self: {type: string, description: This member's name.}
                  members:
                    type: array
                    items:
                      type: object
                      additionalProperties: false
                      required: [name, address, priority, terminating]
                      properties:
                        name: {type: string}
                        address: {type: string}
                        priority: {type: integer}
                        terminating: {type: boolean}
        "400": {$ref: "#/components/responses/BadRequest"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /v1/elections/{name}:
    parameters:
      - $ref: "#/components/parameters/name"
    get:
      operationId: getElection
      summary: Ask who leads, or wait for that to change. Renews the client's registration if it has one.
      parameters: &asking
        - $ref: "#/components/parameters/waitMs"
        - name: token
          in: query
          description: The token of the last answer; left out, empty or null if it had none. The wait ends when it differs.
          schema: {type: integer, format: int64}
        - $ref: "#/components/parameters/client"
        - name: hold
          in: query
          description: >-
            A random ID. Asks for an answer that lasts as long as the lease allows, in place of 250 ms.
            A handover waits until that time has run out or the hold is handed back.
          schema: {$ref: "#/components/schemas/Id"}
      responses: &answers
        "200":
          description: The election's state.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Election"}
        "400": {$ref: "#/components/responses/BadRequest"}
        "409":
          description: The hold was handed back, and cannot be used again.
          content: &error
            application/json:
              schema: {$ref: "#/components/schemas/Error"}
        "429": {$ref: "#/components/responses/TooMany"}
    put:
      operationId: register
      summary: Take part in a run-time election, and ask as GET does.
      description: >-
        A registration ends one lease after its client's last request. So that a waiting client keeps it,
        its waits are cut to a third of a lease.
      parameters: *asking
      responses: *answers
    delete:
      operationId: unregister
      summary: End a registration. The member leaves the election when it has none left.
      parameters:
        - $ref: "#/components/parameters/client"
      responses:
        "204": {description: The client is not registered.}
        "400": {$ref: "#/components/responses/BadRequest"}
        "409": {description: "The group declares this election, so no member can leave it.", content: *error}
  /v1/holds/{name}:
    put:
      operationId: extendHold
      summary: Get more time to stop during a planned handover, which renews the lease while it waits.
      description: Ask again before the time is up. Extensions delay one handover by an hour at most.
      parameters:
        - {name: name, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}}
        - name: election
          in: query
          description: The election in which the hold was granted.
          schema: {type: string, default: main}
      responses:
        "200":
          description: The hold is extended.
          content:
            application/json:
              schema:
                type: object
                additionalProperties: false
                required: [validForMs]
                properties:
                  validForMs: {type: integer, minimum: 1, description: Counted from when the request was sent.}
        "400": {$ref: "#/components/responses/BadRequest"}
        "409": {description: "The hold is over, or cannot be extended any further.", content: *error}
    delete:
      operationId: handBack
      summary: Say that all work under a hold has stopped, so that a handover need not wait for it.
      parameters:
        - {name: name, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}}
      responses:
        "204": {description: The hold is over.}
        "400": {$ref: "#/components/responses/BadRequest"}
  /v1/resign/{name}:
    post:
      operationId: resign
      summary: Begin a planned handover. The member stays a candidate, behind the others.
      parameters:
        - $ref: "#/components/parameters/name"
        - name: token
          in: query
          description: Resign only the tenure with this token.
          schema: {type: integer, format: int64}
        - $ref: "#/components/parameters/tokenHeader"
      responses:
        "204": {description: The handover has begun.}
        "400": {$ref: "#/components/responses/BadRequest"}
        "409": {description: "This member does not lead, or not with that token.", content: *error}
  /v1/data/{name}:
    parameters:
      - $ref: "#/components/parameters/name"
    get:
      operationId: getValue
      summary: Read a value, or wait for it to change. The answer is never stale.
      parameters:
        - $ref: "#/components/parameters/waitMs"
        - name: version
          in: query
          description: The version of the last answer; left out if there was no value. The wait ends when it differs.
          schema: {type: string}
      responses:
        "200":
          description: The value.
          headers:
            Tenure-Version:
              description: Opaque. It changes with every write.
              required: true
              schema: {type: string}
          content:
            application/octet-stream: {}
        "400": {$ref: "#/components/responses/BadRequest"}
        "404": {description: There is no such value., content: *error}
        "503": {$ref: "#/components/responses/Unavailable"}
    put:
      operationId: putValue
      summary: Write a value of up to 65536 bytes.
      parameters: &fence
        - name: token
          in: query
          description: The store refuses the write unless this member still holds the election with this token.
          schema: {type: integer, format: int64}
        - $ref: "#/components/parameters/tokenHeader"
        - name: election
          in: query
          description: The election that the token is from.
          schema: {type: string, default: main}
      requestBody:
        content:
          application/octet-stream: {}
      responses:
        "204": {description: The value is written.}
        "400": {$ref: "#/components/responses/BadRequest"}
        "409": {$ref: "#/components/responses/Fenced"}
        "413": {description: The value is too large., content: *error}
        "429": {$ref: "#/components/responses/TooMany"}
        "503": {$ref: "#/components/responses/Unavailable"}
        "504": {$ref: "#/components/responses/Unknown"}
    delete:
      operationId: deleteValue
      summary: Delete a value.
      parameters: *fence
      responses:
        "204": {description: There is no such value now.}
        "400": {$ref: "#/components/responses/BadRequest"}
        "409": {$ref: "#/components/responses/Fenced"}
        "429": {$ref: "#/components/responses/TooMany"}
        "503": {$ref: "#/components/responses/Unavailable"}
        "504": {$ref: "#/components/responses/Unknown"}
components:
  parameters:
    name:
      name: name
      in: path
      required: true
      description: Up to 8 segments between slashes. None is "." or "..".
      schema: {type: string, maxLength: 200, pattern: "^[A-Za-z0-9._-]+(/[A-Za-z0-9._-]+){0,7}$"}
    tokenHeader:
      name: Tenure-Token
      in: header
      description: The same as the parameter token. If both are given, they must be equal.
      schema: {type: integer, format: int64}
    waitMs:
      name: waitMs
      in: query
      description: How long to wait for a change before answering with the present state.
      schema: {type: integer, minimum: 0, maximum: 60000, default: 0}
    client:
      name: client
      in: query
      description: Tells apart the registrations of several processes in one pod.
      schema: {$ref: "#/components/schemas/Id"}
  schemas:
    Id: {type: string, pattern: "^[A-Za-z0-9._-]{1,64}$"}
    Election:
      type: object
      additionalProperties: false
      required: [isLeader, leader, leaderAddress, token, validForMs]
      properties:
        isLeader: {type: boolean}
        leader:
          type: [string, "null"]
          description: The leader's name. Null if none is known, and on a member that is handing over.
        leaderAddress:
          type: [string, "null"]
          description: The IP address of the leader's pod. Null when leader is.
        token:
          type: [integer, "null"]
          format: int64
          description: The leader's fencing token, whichever member leads. Use it to write only if isLeader is true.
        validForMs:
          type: integer
          minimum: 0
          description: For how long this member may act, counted from when the request was sent. 0 if it does not lead.
    Error:
      type: object
      additionalProperties: false
      required: [error]
      properties:
        error: {type: string, description: One line that names the cause.}
  responses:
    BadRequest: {description: A name or a parameter is not valid., content: *error}
    Fenced: {description: This member does not hold the election with that token. Nothing was written., content: *error}
    TooMany: {description: "A limit on elections, clients or values is reached, or the group's quota in its store. Nothing was written.", content: *error}
    Unavailable: {description: The store did not answer. Nothing was written., content: *error}
    Unknown: {description: The write may or may not have been made., content: *error}
